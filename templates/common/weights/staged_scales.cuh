// Block scales for which A's come through the ring with their stage, so that no warp waits on L2 for them (sm_90).
//% include "common/base.cuh"

// A stage has a line of ROWS scales for each 128 of its DEPTH. This takes the place of an unswapped BlockScales, for a
// warp with SLABS groups of 16 rows. B's scales for one tile lie side by side, so they stay in L1.
template <int ROWS, int DEPTH, int SLABS> struct StagedScales {
  static constexpr int LINES = DEPTH / 128, LINE_BYTES = 4 * ROWS, STAGE_BYTES = LINES * LINE_BYTES;
  struct Values {
    float rows[SLABS][2], columns[1 + GATED];
    DEVICE float of(int slab, int accumulator) const {
      return rows[slab][accumulator / 2 % 2] * columns[accumulator / 4 % (1 + GATED)];
    }
  };

  // What `load` brings for a tile that starts at row `m`. Rows beyond M hold rubbish, and are never stored.
  static DEVICE u32 loaded_bytes(int M, int m) { return LINES * 4 * max(0, min(ROWS, M - m)); }

  static DEVICE void load(u32 to, u32 barrier, const Extras& extras, int M, int K, int m, int k) {
    if (m >= M) return;
#pragma unroll
    for (int line = 0; line < LINES; ++line)
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   :: "r"(to + line * LINE_BYTES),
                      "l"(extras.a_scale + (i64)min(k / 128 + line, (K - 1) / 128) * M + m),
                      "r"(loaded_bytes(M, m) / LINES), "r"(barrier) : "memory");
  }

  const float* of_b[1 + GATED];
  float ahead[1 + GATED];
  u32 row, at;
  int block, last_block;

  // The warp's first accumulator belongs at (m, n), and the sums cover K from `k` on.
  DEVICE StagedScales(const Extras& extras, int, int N, int K, int m, int n, int k, int)
      : row((u32)m % ROWS + threadIdx.x % 32 / 4), block(k / 128), last_block((K - 1) / 128) {
#pragma unroll
    for (int i = 0; i <= GATED; ++i)
      of_b[i] = extras.b_scale + (i64)((u32)weight_row(min(n + 8 * i, N - 1), N) / 128) * (last_block + 1);
    fetch();
  }

  DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i <= GATED; ++i) ahead[i] = of_b[i][min(block, last_block)];
    ++block;
  }

  // Call this once a stage has arrived, with the address of its lines.
  DEVICE void turn_to(u32 lines) { at = lines + 4 * row; }

  DEVICE Values next() {
    Values now;
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i)
      asm volatile("ld.shared.f32 %0, [%1];" : "=f"(now.rows[i / 2][i % 2])
                   : "r"(at + i / 2 * 256 + i % 2 * 32) : "memory");
#pragma unroll
    for (int i = 0; i <= GATED; ++i) now.columns[i] = ahead[i];
    at += LINE_BYTES;
    fetch();
    return now;
  }
};
