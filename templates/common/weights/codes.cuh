// A quantised weight's codes, and the arithmetic that dequantises them. A row of codes is 16-byte pieces.
// Word p of a piece holds what lane p of a quad gives the tensor cores, so no lane needs another's.
//% include "common/base.cuh"

constexpr int CODE_BITS = {{ code_bits }}, SPAN = {{ span }}, SPAN_LINES = {{ 1 + zero_points }};
constexpr int PIECE_K = 128 / CODE_BITS, WORD_REGISTERS = 8 * ELEMENT_BYTES / CODE_BITS;
constexpr bool ZERO_POINTS = {{ zero_points }};
static_assert({{ (weights in ("int4", "int8", "e4m3", "mxfp4", "nvfp4")) | int }},
              "no Dequantiser takes {{ weights }} weights");

// The parts of a packed weight in global memory.
struct PackedWeight {
  const uint4* codes;
  const u16* side;
  i64 pieces, pitch;

  DEVICE PackedWeight(const u8* data, int N, int K)
      : codes((const uint4*)(data + {{ header_bytes }})), pieces(K / PIECE_K), pitch((N + 7) / 8 * 8) {
    side = (const u16*)(codes + N * pieces);
  }

  DEVICE const uint4* piece(int n, int k) const { return codes + n * pieces + (u32)k / PIECE_K; }
  // The zero point is `pitch` further on.
  DEVICE const u16* scale(int n, int k) const { return side + (u32)k / SPAN * SPAN_LINES * pitch + n; }
};

// Any function of three words in one instruction. Left to itself, the compiler spends one on each constant.
template <int TABLE> DEVICE u32 logic(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(a) : "r"(b), "r"(c), "n"(TABLE));
  return a;
}
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) { return logic<0xEA>(word, mask, bits); }
DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 bits) { return logic<0x6A>(word, mask, bits); }

//% if element_bytes == 2
// Pairs of 16-bit floats. Their arithmetic takes turns with the tensor cores, so each multiplication shows in
// the time of a decode.
constexpr u32 BOTH = 0x00010001, SIGNS = 0x8000 * BOTH, FIELD = ((1 << CODE_BITS) - 1) * BOTH;

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  asm("fma.rn.{{ in_type }}x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
DEVICE u32 multiply_pair(u32 a, u32 b) { return fma_pair(a, b, SIGNS); }
DEVICE u32 power_of_two(int exponent) {
  return ({{ "127 + exponent << 7" if in_type == "bf16" else "15 + exponent << 10" }}) * BOTH;
}
//% endif
