// The warpgroup product of 64 rows by {{ wgmma_n }} columns, both operands in shared memory (sm_90a).
//% include "common/ptx/wgmma_sync.cuh"

// A narrow tail repeats all this for fewer columns, which take the first of the same registers.
//% for columns in range(wgmma_n, 0, -(tail_columns or wgmma_n))
//% set count, total = columns // 2, wgmma_n // 2
//% if not loop.first
namespace columns_{{ columns }} {
//% endif
// Adds step `step` of the `slab`th 64 rows of `left` times `right` to `d`, or replaces `d` unless `accumulate`.
template <class Left, class Right>
DEVICE void wgmma(Accumulator (&d)[{{ total }}], u32 left, int slab, u32 right, int step, int accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %{{ count + 2 }}, 0;"
               " wgmma.mma_async.sync.aligned.m64n{{ columns }}k{{ 32 // element_bytes }}"
               ".{{ "s32" if in_type == "s8" else "f32" }}.{{ in_type }}.{{ in_type }}"
               " { /*% for i in range(count) %*/%{{ i }}{{ ", " if not loop.last }}/*% endfor %*/ },"
               " %{{ count }}, %{{ count + 1 }}, keep"
//% if in_type != "s8"
               ", 1, 1"
//% endif
//% if element_bytes == 2
               ", %{{ count + 3 }}, %{{ count + 4 }}"
//% endif
               "; }"
               : /*% for i in range(count) %*/"+" ACCUMULATOR(d[{{ i }}]){{ ", " if not loop.last }}/*% endfor %*/
               : "l"(Left::descriptor(left, Left::slab_offset(slab) + Left::step_offset(step))),
                 "l"(Right::descriptor(right, Right::step_offset(step))),
                 "r"(accumulate), "n"(Left::TRANSPOSED), "n"(Right::TRANSPOSED));
}

// Adds a stage of DEPTH to `acc`, or replaces that unless `accumulate`, and leaves the last products in flight.
// `on_retired` is called as soon as those of the stage before have finished.
template <class Left, class Right, int DEPTH, int SLABS, class OnRetired>
DEVICE void add_chained(Accumulator (&acc)[SLABS][{{ total }}], u32 left, int first_slab, u32 right, int accumulate,
                        OnRetired on_retired) {
  const u32 rows = left + Left::slab_offset(first_slab);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < DEPTH / STEP; ++step)
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) wgmma<Left, Right>(acc[slab], rows, slab, right, step, accumulate | step);
  wgmma_commit();
  wgmma_wait<1>();
  on_retired();
}

// Adds a stage of DEPTH to `totals`, 128 of K and one slab at a time, by way of `part`. The tensor cores wait for the
// addition, unless another warpgroup has work for them. `on_read` is called as soon as the stage is free.
template <class Left, class Right, int DEPTH, int SLABS, class Scales, class OnRead>
DEVICE void add_promoted(Accumulator (&totals)[SLABS][{{ total }}], Part (&part)[{{ total }}], u32 left, int first_slab,
                         u32 right, Scales& scales, OnRead on_read) {
  constexpr int STEPS = DEPTH / STEP, RUN = 128 / STEP;
  const u32 rows = left + Left::slab_offset(first_slab);
#pragma unroll
  for (int first = 0; first < STEPS; first += RUN) {
    const auto factors = scales.next();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      pin(part);
      wgmma_fence();
#pragma unroll
      for (int step = first; step < first + RUN && step < STEPS; ++step)
        wgmma<Left, Right>(part, rows, slab, right, step, step > first);
      wgmma_commit();
      wgmma_wait<0>();
      pin(part);
      if (first + RUN >= STEPS && slab == SLABS - 1) on_read();
#pragma unroll
      for (int i = 0; i < {{ count }}; ++i) totals[slab][i] += part[i] * factors.of(slab, i);
    }
  }
}
//% if not loop.first
}
//% endif
//% endfor
