// Reads the scales of an fp8 product that has one for each block of 128.
//% include "common/base.cuh"

// A thread's scales for one 128 of K: for GROUPS groups of 16 rows of the tensor cores' result, SPACING apart,
// by its COLUMNS. A's scales are stored [K/128, M], and B's [N/128, K/128]. Without block scaling, all are 1.
// Unless SWAPPED the columns are rows of B, and lie within one block of it, or one of gate and one of up.
template <bool SWAPPED, int GROUPS, int SPACING, int COLUMNS> struct BlockScales {
  static constexpr int COLUMN_COUNT = SWAPPED ? COLUMNS / 4 : 1 + GATED;
  struct Values {
    float rows[GROUPS][2], columns[COLUMN_COUNT];
    DEVICE float of(int group, int accumulator) const {
      if constexpr (!BLOCK_SCALED) return 1;
      return rows[group][accumulator / 2 % 2] *
             columns[SWAPPED ? accumulator / 4 * 2 + accumulator % 2 : accumulator / 4 % COLUMN_COUNT];
    }
  };

  const Extras& extras;
  int M, N, blocks, m, n, block;
  Values ahead;

  // The warp's first accumulator belongs at (m, n), and the sums cover K from `k` to `k_end`.
  DEVICE BlockScales(const Extras& extras, int M, int N, int K, int m, int n, int k, int k_end)
      : extras(extras), M(M), N(N), blocks(ceil_div(K, 128)), m(m), n(n), block(k / 128) {
    if constexpr (!BLOCK_SCALED) return;
    // Loads run only one block ahead, which hides L2's latency but not that of memory.
    for (int later = block + 1 + threadIdx.x % 32; later < min(blocks, ceil_div(k_end, 128)); later += 32) {
#pragma unroll
      for (int row = 0; row < (SWAPPED ? COLUMNS : GROUPS * SPACING); row += SWAPPED ? 32 : SPACING)
        prefetch(of_a(m + row, later));
      prefetch(of_b(n, later));
    }
    fetch();
  }

  static DEVICE void prefetch(const float* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }
  DEVICE const float* of_a(int row, int at) const { return extras.a_scale + (i64)at * M + min(row, M - 1); }
  DEVICE const float* of_b(int row, int at) const {
    return extras.b_scale + (i64)((u32)weight_row(min(row, N - 1), N) / 128) * blocks + at;
  }

  DEVICE void fetch() {
    const int at = min(block++, blocks - 1), quad = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
      const int row = i / 2 * SPACING + i % 2 * 8 + quad;
      ahead.rows[i / 2][i % 2] = *(SWAPPED ? of_b(n + row, at) : of_a(m + row, at));
    }
#pragma unroll
    for (int i = 0; i < COLUMN_COUNT; ++i)
      ahead.columns[i] = *(SWAPPED ? of_a(m + i / 2 * 8 + 2 * place + i % 2, at) : of_b(n + 8 * i, at));
  }

  DEVICE Values next() {
    if constexpr (!BLOCK_SCALED) return {};
    const Values now = ahead;
    fetch();
    return now;
  }
};
