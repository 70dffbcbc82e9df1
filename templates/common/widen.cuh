// Turns a packed weight's codes into elements of the activations' type, in registers. A row of codes is 16-byte pieces.
// Word p of a piece holds what lane p of a quad gives the tensor cores, so no lane needs another's.
constexpr int CODE_BITS = {{ code_bits }}, SPAN = {{ span }}, SPAN_LINES = {{ 1 + zero_points }};
constexpr int PIECE_K = 128 / CODE_BITS, WORD_REGISTERS = 8 * ELEMENT_BYTES / CODE_BITS;
constexpr bool ZERO_POINTS = {{ zero_points }};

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
// Pairs of 16-bit floats. In MAGIC's binade the last place is 1, so an integer set in its low bits is added to it.
constexpr bool BRAIN = {{ (in_type == "bf16") | int }};
constexpr u32 SIGNS = 0x80008000, ONES = BRAIN ? 0x3F803F80 : 0x3C003C00, MAGIC = BRAIN ? 0x43004300 : 0x64006400;

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  asm("fma.rn.{{ in_type }}x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
DEVICE u32 add_pair(u32 a, u32 b) { return fma_pair(a, ONES, b); }
DEVICE u32 multiply_pair(u32 a, u32 b) { return fma_pair(a, b, SIGNS); }

// For one row and group. It takes the scale and the zero point in both halves of a word, and gives the `index`th
// register of a word of codes. Only the product with the scale is rounded.
struct Widener {
  u32 scale, offset;
//% if weights == "int4"
  // Odd nibbles are used where they lie, which spares a shift. In fp16 they add 16 times their value to MAGIC.
  // In bf16 they are subnormals, which the largest factor turns into quarters.
  u32 odd_scale, odd_offset;

  DEVICE Widener(u32 scale, u32 zero)
      : scale(scale), offset(SIGNS | MAGIC | (ZERO_POINTS ? zero : 0x00080008)), odd_scale(BRAIN ? multiply_pair(scale, 0x40804080) : scale) {
    if constexpr (BRAIN) odd_offset = ZERO_POINTS ? fma_pair(offset, 0x3E803E80, 0x42004200) : 0xC000C000;  // -zero / 4
    else odd_offset = 0xD400D400 | (ZERO_POINTS ? zero : 0x00080008) << 4;                                   // -(64 + zero)
  }

  DEVICE u32 operator()(u32 word, int index) const {
    word >>= index / 2 * 8;
    if (index % 2 == 0) return multiply_pair(add_pair(mask_and_set(word, 0x000F000F, MAGIC), offset), scale);
    const u32 odd = BRAIN ? word & 0x00F000F0 : mask_and_set(word, 0x00F000F0, MAGIC);
    return multiply_pair(fma_pair(odd, BRAIN ? 0x7F007F00 : 0x2C002C00, odd_offset), odd_scale);
  }
//% else
//% if weights == "e4m3"

  // Moved into place, the fields make the right number times a power of two, subnormals included.
  DEVICE Widener(u32 scale, u32) : scale(scale), offset(BRAIN ? 0x7B807B80 : 0x5C005C00) {}
  DEVICE u32 exact(u32 word) const {
    return multiply_pair(mask_and_set(word << 8, SIGNS, (word & 0x007F007F) << (BRAIN ? 4 : 7)), offset);
  }
//% elif in_type == "bf16"

  // The low bytes, less 128. bf16 has room for seven bits; the eighth chooses between taking away 128 and 256.
  static DEVICE u32 centred(u32 word) {
    return add_pair(mask_and_set(word, 0x007F007F, MAGIC), mask_and_flip(word, 0x00800080, SIGNS | MAGIC | 0x00800080));
  }
  DEVICE Widener(u32 scale, u32 zero) : scale(scale), offset(centred(zero) ^ SIGNS) {}
  DEVICE u32 exact(u32 word) const { return ZERO_POINTS ? add_pair(centred(word), offset) : centred(word); }
//% else

  DEVICE Widener(u32 scale, u32 zero) : scale(scale), offset(SIGNS | MAGIC | (ZERO_POINTS ? zero : 0x00800080)) {}
  DEVICE u32 exact(u32 word) const { return add_pair(mask_and_set(word, 0x00FF00FF, MAGIC), offset); }
//% endif
  DEVICE u32 operator()(u32 word, int index) const { return multiply_pair(exact(word >> 8 * index), scale); }
//% endif
};
//% else
// Four bits are padded to eight, exactly. The scale cannot go with them, so `factor` multiplies each group's sum.
struct Widener {
  float factor;
  u32 zeros;

  DEVICE Widener(u32 scale, u32 zero) : zeros(ZERO_POINTS ? zero * 0x0101 : 0x08080808) {
    asm("cvt.f32.f16 %0, %1;" : "=f"(factor) : "h"((u16)scale));
    factor *= {{ "512" if in_type == "e4m3" else "1" if zero_points else "0.0625f" }};
  }

  DEVICE u32 operator()(u32 word, int index) const {
//% if in_type == "e4m3"
    // As e4m3, the bytes 0 to 15 are those multiples of 2^-9.
    const u32 codes = word >> 4 * index & 0x0F0F0F0F;
    u32 magnitudes;
    asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(magnitudes) : "r"(codes), "r"(zeros), "r"(0));
    return mask_and_set(0x7F7F7F7F + zeros - codes, 0x80808080, magnitudes);
//% elif zero_points
    return ((word >> 4 * index & 0x0F0F0F0F) + (0x80808080 - zeros)) ^ 0x80808080;  // the top bits stop any borrow
//% else
    return mask_and_flip(word << 4 * (1 - index), 0xF0F0F0F0, 0x80808080);  // 16 times the value, with no sign to extend
//% endif
  }
};
//% endif
