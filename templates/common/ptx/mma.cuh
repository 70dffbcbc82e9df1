// One warp adds the product of 16 rows by 8 columns, over 32 bytes of K, to `d` (sm_80 and later).
// The fragments of every type hold the same bytes, so kernels move operands as 16-bit words.
//% include "common/base.cuh"

using Word = u16;

DEVICE void mma_sync(Part (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
//% set part_type = "s32" if in_type == "s8" else "f32"
  asm volatile("mma.sync.aligned.m16n8k{{ 32 // element_bytes }}.row.col"
               ".{{ part_type }}.{{ in_type }}.{{ in_type }}.{{ part_type }}"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+" PART(d[0]), "+" PART(d[1]), "+" PART(d[2]), "+" PART(d[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// The tensor cores would cut an fp32 value short, which biases the sum towards zero.
DEVICE u32 rounded_operand(u32 bits) {
//% if in_type == "tf32"
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
//% endif
  return bits;
}

// `scale` gives the factor for each of the four accumulators, and counts only if the sum is promoted.
template <class Scale> DEVICE void mma(Part (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, Scale scale) {
  Part part[4] = {};
  mma_sync(PROMOTES ? part : d, rounded_operand(a0), rounded_operand(a1), rounded_operand(a2), rounded_operand(a3),
           rounded_operand(b0), rounded_operand(b1));
  if constexpr (PROMOTES) {
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += part[i] * scale(i);
  }
}

// The start of one product of a batch. Strides count elements.
DEVICE const Word* operand_of_batch(const Word* data, i64 stride) {
  return (const Word*)((const Element*)data + grid_batch() * stride);
}
