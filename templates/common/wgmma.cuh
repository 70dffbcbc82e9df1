// The warpgroup product of 64 rows by {{ wgmma_n }} columns, both operands in shared memory (sm_90a). A step is 32 bytes of K.
constexpr int STEP = 32 / ELEMENT_BYTES;

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// wgmma writes registers behind the compiler's back; this keeps their uses on the right side of a wait.
template <int COUNT> DEVICE void pin(Accumulator (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+" ACCUMULATOR(values[i]) :: "memory");
}

//% set count = wgmma_n // 2
// Adds step `step` of the `slab`th 64 rows of `left` times `right` to `d`, or replaces `d` unless `accumulate`.
template <class Left, class Right>
DEVICE void wgmma(Accumulator (&d)[{{ count }}], u32 left, int slab, u32 right, int step, int accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %{{ count + 2 }}, 0;"
               " wgmma.mma_async.sync.aligned.m64n{{ wgmma_n }}k{{ 32 // element_bytes }}.{{ "s32" if in_type == "s8" else "f32" }}.{{ in_type }}.{{ in_type }}"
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

// Adds a stage of DEPTH to `totals`, 128 of K and one slab at a time, by way of `part`. The tensor cores wait for the
// addition, unless another warpgroup has work for them. `on_read` is called as soon as the stage is free.
template <class Left, class Right, int DEPTH, int SLABS, class Scales, class OnRead>
DEVICE void add_promoted(Accumulator (&totals)[SLABS][{{ count }}], Accumulator (&part)[{{ count }}], u32 left, u32 right,
                         Scales& scales, OnRead on_read) {
  constexpr int STEPS = DEPTH / STEP, RUN = 128 / STEP;
#pragma unroll
  for (int first = 0; first < STEPS; first += RUN) {
    const auto factors = scales.next();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      pin(part);
      wgmma_fence();
#pragma unroll
      for (int step = first; step < first + RUN && step < STEPS; ++step) wgmma<Left, Right>(part, left, slab, right, step, step > first);
      wgmma_commit();
      wgmma_wait<0>();
      pin(part);
      if (first + RUN >= STEPS && slab == SLABS - 1) on_read();
#pragma unroll
      for (int i = 0; i < {{ count }}; ++i) totals[slab][i] += part[i] * factors.of(slab, i);
    }
  }
}
