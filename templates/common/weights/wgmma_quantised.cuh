// The warpgroup product of 64 rows of a quantised weight, dequantised in registers, by {{ wgmma_n }} columns (sm_90a).
//% include "common/ptx/wgmma_sync.cuh"
//% include "common/weights/dequantise.cuh"
//% include "common/weights/packed_tile.cuh"
//% include "common/ptx/wgmma_registers.cuh"

//% set count = wgmma_n // 2
// Warps beyond a tile's last row dequantise like the rest, since skipping it gains 2% at most.
// One slab's part of a stage on its way from shared memory to the tensor cores. Every index is known when compiling,
// so only what has been read and not yet dequantised takes registers.
template <class Left, int DEPTH> struct SlabCodes {
  static constexpr int RUN_K = 2 * PIECE_K;
  u32 codes[DEPTH / RUN_K][4], scales[Left::SPANS][4] = {};

  // Whatever starts within K from `first` to `end`.
  DEVICE void read(u32 tile, int slab, int first, int end) {
#pragma unroll
    for (int run = 0; run < DEPTH / RUN_K; ++run)
      if (first <= run * RUN_K && run * RUN_K < end) Left::read_codes(codes[run], tile, slab, run);
#pragma unroll
    for (int span = 0; span < Left::SPANS; ++span)
      if (first <= span * SPAN && span * SPAN < end) Left::read_scales(scales[span], tile, slab, span);
  }

  DEVICE Dequantiser dequantiser(int k, int half) const {
    return Dequantiser(scales[k / SPAN][half], {{ "k" if is_fp4 else "scales[k / SPAN][2 + half]" }});
  }

  // STEPS steps, from `k` on.
  template <int STEPS> DEVICE void dequantise(u32 (&fragments)[STEPS][4], int k) const {
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
      const int at = k + i / 2 * (STEP / 2), piece = at / PIECE_K, half = i % 2;
      fragments[i / 4][i % 4] =
          dequantiser(at, half)(codes[piece / 2][piece % 2 * 2 + half], at % PIECE_K / (STEP / 2));
    }
    pin(fragments);
  }
};

//% if element_bytes == 2
// As for dense operands. An instruction reads its registers while it runs, so a stage goes in an even number of
// batches, and one batch is dequantised while the one before is in flight.
template <class Left, class Right, int DEPTH, int SLABS, class OnRetired>
DEVICE void add_chained(Accumulator (&acc)[SLABS][{{ count }}], u32 left, int first_slab, u32 right, int accumulate,
                        OnRetired on_retired) {
  constexpr int BATCH_K = {{ batch_k }}, STEPS = BATCH_K / STEP;
  SlabCodes<Left, DEPTH> slabs[SLABS];
#pragma unroll
  for (int k = 0; k < DEPTH; k += BATCH_K) {
    u32 fragments[SLABS][STEPS][4];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      slabs[slab].read(left, first_slab + slab, k ? k + BATCH_K : 0, k + 2 * BATCH_K);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) slabs[slab].dequantise(fragments[slab], k);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab)
        wgmma<Right>(acc[slab], fragments[slab][step], right, k / STEP + step, accumulate | k | step);
    wgmma_commit();
    wgmma_wait<1>();
    if (k == 0) on_retired();
  }
}
//% else
// As for dense operands, a group and a slab at a time. The next is dequantised while the tensor cores sum this one.
template <class Left, class Right, int DEPTH, int SLABS, class Scales, class OnRead>
DEVICE void add_promoted(Accumulator (&totals)[SLABS][{{ count }}], Part (&part)[{{ count }}], u32 left, int first_slab,
                         u32 right, Scales&, OnRead on_read) {
  constexpr int STEPS = SPAN / STEP, TURNS = DEPTH / SPAN * SLABS;
  SlabCodes<Left, DEPTH> slabs[SLABS];
  u32 fragments[TURNS][STEPS][4];
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) slabs[slab].read(left, first_slab + slab, 0, 2 * SPAN);
  slabs[0].dequantise(fragments[0], 0);
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int slab = turn % SLABS, k = turn / SLABS * SPAN;
    pin(part);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) wgmma<Right>(part, fragments[turn][step], right, k / STEP + step, step);
    wgmma_commit();
    slabs[slab].read(left, first_slab + slab, k + 2 * SPAN, k + 3 * SPAN);
    if (turn + 1 < TURNS) slabs[(turn + 1) % SLABS].dequantise(fragments[turn + 1], (turn + 1) / SLABS * SPAN);
    const float factors[2] = {slabs[slab].dequantiser(k, 0).factor, slabs[slab].dequantiser(k, 1).factor};
    wgmma_wait<0>();
    pin(part);
    if (turn == TURNS - 1) on_read();
#pragma unroll
    for (int i = 0; i < {{ count }}; ++i) totals[slab][i] += part[i] * factors[i / 2 % 2];
  }
}
//% endif
