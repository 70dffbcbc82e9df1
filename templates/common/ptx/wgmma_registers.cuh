// The warpgroup product of 64 rows in registers by {{ wgmma_n }} columns in shared memory (sm_90a).
//% include "common/ptx/wgmma_sync.cuh"

//% set count = wgmma_n // 2
//% set whole = in_type == "s8"
// Adds `a` times step `step` of `right` to `d`, or replaces `d` unless `accumulate`.
template <class Right>
DEVICE void wgmma(Part (&d)[{{ count }}], const u32 (&a)[4], u32 right, int step, int accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %{{ count + 5 }}, 0;"
               " wgmma.mma_async.sync.aligned.m64n{{ wgmma_n }}k{{ 32 // element_bytes }}"
               ".{{ "s32" if whole else "f32" }}.{{ in_type }}.{{ in_type }}"
               " { /*% for i in range(count) %*/%{{ i }}{{ ", " if not loop.last }}/*% endfor %*/ },"
               " { %{{ count }}, %{{ count + 1 }}, %{{ count + 2 }}, %{{ count + 3 }} }, %{{ count + 4 }},"
               " keep{{ ", 1, 1" if not whole }}{{ ", 0" if element_bytes == 2 }}; }"
               : /*% for i in range(count) %*/"+" PART(d[{{ i }}]){{ ", " if not loop.last }}/*% endfor %*/
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                 "l"(Right::descriptor(right, Right::step_offset(step))), "r"(accumulate));
}
