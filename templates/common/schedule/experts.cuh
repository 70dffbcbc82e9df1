// Finds which expert a tile belongs to, from the groups' sizes on the device.
//% include "common/base.cuh"

// Where each expert's rows of A and C start, and its rows of tiles, in shared memory. The last entry has the totals.
// Sizes come from the device unchecked, so a negative one counts as zero, and rows beyond M do not exist.
struct Experts {
  static constexpr int BYTES = GROUPED ? 8 * (EXPERTS + 1) : 0;
  struct Start { u32 row, tile_row; };
  Start* starts;

  // The sum over this lane and those before it, on top of `carry`, which moves on to the whole warp's.
  static DEVICE u32 running_sum(u32 value, u32& carry, u32 limit) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 before = __shfl_up_sync(~0u, value, distance);
      if (threadIdx.x % 32 >= distance) value = min(value + before, limit);
    }
    value = min(value + carry, limit);
    carry = __shfl_sync(~0u, value, 31);
    return value;
  }

  // Called by one warp, before a barrier over the block.
  template <int TILE_ROWS> DEVICE void count(const int* sizes, int M) const {
    const int lane = threadIdx.x % 32;
    u32 rows = 0, tile_rows = 0;
    if (lane == 0) starts[0] = {0, 0};
#pragma unroll 4
    for (int first = 0; first < EXPERTS; first += 32) {
      const int expert = first + lane, size = expert < EXPERTS ? max(0, min(__ldcg(sizes + expert), M)) : 0;
      const u32 earlier = rows, end = running_sum(size, rows, M), before = __shfl_up_sync(~0u, end, 1);
      const u32 tile_end = running_sum(ceil_div(end - (lane ? before : earlier), TILE_ROWS), tile_rows, M);
      if (expert < EXPERTS) starts[expert + 1] = {end, tile_end};
    }
  }

  DEVICE u32 tile_rows() const { return starts[EXPERTS].tile_row; }

  // The last that starts at or before this row of tiles, and so not an empty one.
  DEVICE int owner(u32 tile_row) const {
    int expert = 0;
#pragma unroll
    for (int step = 1 << 30; step; step /= 2)
      if (step < EXPERTS && starts[min(expert + step, EXPERTS)].tile_row <= tile_row) expert += step;
    return expert;
  }
};
