// The sparse warpgroup product of 64 rows of a 2:4 weight by {{ wgmma_n }} columns (sm_90a).
// An instruction takes 32 of K.
//% include "common/ptx/wgmma_sync.cuh"
//% include "common/weights/packed_tile.cuh"

//% set count = wgmma_n // 2
// The first two lanes of each quad give the positions if `step` is even within its batch, and otherwise the last two.
template <class Left, class Right, int LANES>
DEVICE void wgmma(Accumulator (&d)[{{ count }}], u32 left, int slab, u32 right, int step, u32 positions,
                  int accumulate) {
  using Values = typename Left::Codes;
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %{{ count + 4 }}, 0;"
               " wgmma.mma_async.sp.sync.aligned.m64n{{ wgmma_n }}k32.f32.{{ in_type }}.{{ in_type }}"
               " { /*% for i in range(count) %*/%{{ i }}{{ ", " if not loop.last }}/*% endfor %*/ },"
               " %{{ count }}, %{{ count + 1 }}, %{{ count + 2 }}, %{{ count + 3 }}, keep, 1, 1, 0, 0; }"
               : /*% for i in range(count) %*/"+f"(d[{{ i }}]){{ ", " if not loop.last }}/*% endfor %*/
               : "l"(Values::descriptor(left, Values::slab_offset(slab) + Values::step_offset(step))),
                 "l"(Right::descriptor(right, Right::step_offset(2 * step))),
                 "r"(positions), "n"(LANES), "r"(accumulate));
}

// As for dense operands. An instruction reads its positions while it runs, so a stage goes in an even number of
// batches, and one batch's are made ready while the one before is in flight.
template <class Left, class Right, int DEPTH, int SLABS, class OnRetired>
DEVICE void add_chained(Accumulator (&acc)[SLABS][{{ count }}], u32 left, int first_slab, u32 right, int accumulate,
                        OnRetired on_retired) {
  constexpr int STEPS = DEPTH % 128 ? 1 : 2, BATCHES = DEPTH / 32 / STEPS;
  u32 stored[BATCHES][SLABS];
#pragma unroll
  for (int i = 0; i < BATCHES * SLABS; ++i)
    stored[i / SLABS][i % SLABS] =
        Left::template read_positions<2 * STEPS>(left, first_slab + i % SLABS, i / SLABS * 2 * STEPS);
  const u32 rows = left + Left::Codes::slab_offset(first_slab);
#pragma unroll
  for (int batch = 0; batch < BATCHES; ++batch) {
    u32 positions[SLABS];
    pin(stored[batch]);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) positions[slab] = stored[batch][slab] ^ {{ usual_positions }} * 0x10001u;
    pin(positions);
    wgmma_fence();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      wgmma<Left, Right, 0>(acc[slab], rows, slab, right, batch * STEPS, positions[slab], accumulate | batch);
      if constexpr (STEPS == 2)
        wgmma<Left, Right, 1>(acc[slab], rows, slab, right, batch * STEPS + 1, positions[slab], 1);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (batch == 0) on_retired();
  }
}
