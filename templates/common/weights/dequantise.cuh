// Turns a packed weight's codes into elements of the activations' type, in registers.
//% include "common/weights/codes.cuh"

//% if is_fp4
//% include "common/weights/e2m1.cuh"
//% elif element_bytes == 2
// For one row and group. It takes the scale and the zero point in both halves of a word, and gives the `index`th
// register of a word of codes, times 2^-SHORTFALL. Only the product with the scale is rounded.
// Odd nibbles are used where they lie, which spares a shift, so each of a byte's PLACES has constants of its own.
struct Dequantiser {
  static constexpr int PLACES = 8 / CODE_BITS, SHORTFALL = {{ shortfall }};
  u32 scales[PLACES], offsets[PLACES];
//% if weights == "e4m3"

  // Moved into place, the fields make the right number times a power of two, subnormals included.
  static constexpr int SHIFT = {{ 4 if in_type == "bf16" else 7 }};
  DEVICE Dequantiser(u32 scale, u32)
      : scales{SHORTFALL ? multiply_pair(scale, power_of_two(120 - SHORTFALL)) : scale} {}

  DEVICE u32 dequantise(u32 word, int) const {
    const u32 small = mask_and_set(word << 8, SIGNS, (word & 0x7F * BOTH) << SHIFT);
    return multiply_pair(SHORTFALL ? small : multiply_pair(small, power_of_two(8)), scales[0]);
  }
//% elif in_type == "bf16"

  // A byte read as bf16 is that many times 2^-133. The middle code is a power of two, so its product with the scale
  // is exact, and one instruction does everything. Any other zero point must be taken away first.
  DEVICE Dequantiser(u32 scale, u32 zero) {
#pragma unroll
    for (int place = 0; place < PLACES; ++place) {
      scales[place] = multiply_pair(scale, power_of_two((ZERO_POINTS ? 6 : 133) - 4 * place - SHORTFALL));
      offsets[place] = ZERO_POINTS ? multiply_pair(zero << 4 * place, SIGNS | power_of_two(127))
                       : place     ? offsets[0] : multiply_pair(scale, SIGNS | power_of_two(CODE_BITS - 1 - SHORTFALL));
    }
  }

  DEVICE u32 dequantise(u32 word, int place) const {
    const u32 codes = word & FIELD << 4 * place;
    if constexpr (ZERO_POINTS) return multiply_pair(fma_pair(codes, power_of_two(127), offsets[place]), scales[place]);
    else return fma_pair(codes, scales[place], offsets[place]);
  }
//% else

  // The last place of 1024 is 1, so an integer set in its low bits is added to it.
  DEVICE Dequantiser(u32 scale, u32 zero) {
#pragma unroll
    for (int place = 0; place < PLACES; ++place) {
      scales[place] = scale;
      offsets[place] = SIGNS | power_of_two(10 - 4 * place) | (ZERO_POINTS ? zero : BOTH << CODE_BITS - 1) << 4 * place;
    }
  }

  DEVICE u32 dequantise(u32 word, int place) const {
    const u32 raised = mask_and_set(word, FIELD << 4 * place, power_of_two(10));
    return multiply_pair(fma_pair(raised, power_of_two(-4 * place), offsets[place]), scales[place]);
  }
//% endif

  DEVICE u32 operator()(u32 word, int index) const { return dequantise(word >> index / PLACES * 8, index % PLACES); }
};
//% else
// Four bits are padded to eight, exactly. The scale cannot go with them, so `factor` multiplies each group's sum.
struct Dequantiser {
  float factor;
  u32 zeros;

  DEVICE Dequantiser(u32 scale, u32 zero) : zeros(ZERO_POINTS ? zero * 0x0101 : 0x08080808) {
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
    // This is 16 times the value, with no sign to extend.
    return mask_and_flip(word << 4 * (1 - index), 0xF0F0F0F0, 0x80808080);
//% endif
  }
};
//% endif
