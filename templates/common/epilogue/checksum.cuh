// Adds accumulators, and their squares, to their rows' checksums. The plan points `amax` at a pair for each row.
//% include "common/base.cuh"

// Called by whole warps. The lanes that have parts of one row are from FIRST to LAST apart, by powers of two.
// Half of them carry on with the sum and half with the squares, so that both share each shuffle.
template <int FIRST, int LAST> DEVICE void add_to_checksum(const Extras& extras, int row, bool inside, float sum,
                                                           float squares) {
  const bool has_squares = threadIdx.x & FIRST;
  float value = (has_squares ? squares : sum) + __shfl_xor_sync(~0u, has_squares ? sum : squares, FIRST);
#pragma unroll
  for (int distance = 2 * FIRST; distance <= LAST; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  const int adds = inside && !(threadIdx.x & 2 * (LAST - FIRST));
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %0, 0; @adds red.global.add.f32 [%1], %2; }"
               :: "r"(adds), "l"(extras.amax + 2 * (i64)row + has_squares), "f"(value));
}

// The lane's first sum of a patch belongs at (m, n) of C. Sums beyond C's edges may be rubbish.
template <bool SWAPPED> DEVICE void add_to_checksums(const Extras& extras, const Output& c, int m, int n, Quad sums) {
  constexpr int NEXT = !SWAPPED, RIGHT = GATED ? 0 : 8;
  const float x = n < c.columns ? sums.x : 0, y = n + NEXT < c.columns ? sums.y : 0;
  const float z = n + RIGHT < c.columns ? sums.z : 0, w = n + NEXT + RIGHT < c.columns ? sums.w : 0;
  if constexpr (SWAPPED) {
    add_to_checksum<4, 16>(extras, m, m < c.rows, x + z, x * x + z * z);
    add_to_checksum<4, 16>(extras, m + 1, m + 1 < c.rows, y + w, y * y + w * w);
  } else {
    add_to_checksum<1, 2>(extras, m, m < c.rows, x + y + z + w, x * x + y * y + z * z + w * w);
  }
}
