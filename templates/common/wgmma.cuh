// The warpgroup product of 64 x 16 by 16 x {{ wgmma_n }}, both operands in shared memory (sm_90a).
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// wgmma writes registers behind the compiler's back; this keeps their uses on the right side of a wait.
template <int COUNT> DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i]) :: "memory");
}

//% set count = wgmma_n // 2
// Adds step `step` of the `slab`th 64 rows of `left` times `right` to `d`, or replaces `d` unless `accumulate`.
template <class Left, class Right>
DEVICE void wgmma(float (&d)[{{ count }}], u32 left, int slab, u32 right, int step, int accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %{{ count + 2 }}, 0;"
               " wgmma.mma_async.sync.aligned.m64n{{ wgmma_n }}k16.f32.{{ in_type }}.{{ in_type }}"
               " { /*% for i in range(count) %*/%{{ i }}{{ ", " if not loop.last }}/*% endfor %*/ },"
               " %{{ count }}, %{{ count + 1 }}, keep, 1, 1, %{{ count + 3 }}, %{{ count + 4 }}; }"
               : /*% for i in range(count) %*/"+f"(d[{{ i }}]){{ ", " if not loop.last }}/*% endfor %*/
               : "l"(Left::descriptor(left, Left::slab_offset(slab) + Left::step_offset(step))),
                 "l"(Right::descriptor(right, Right::step_offset(step))),
                 "r"(accumulate), "n"(Left::TRANSPOSED), "n"(Right::TRANSPOSED));
}
