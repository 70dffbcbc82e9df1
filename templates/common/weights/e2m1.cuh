// The Dequantiser of MXFP4 and NVFP4, whose codes are 4-bit floats.
//% include "common/weights/codes.cuh"

// It takes a word of the side table in both halves of `pair`, and any K within a piece of codes. That word has
// the scales of two groups, each an unsigned 8-bit float.
struct Dequantiser {
  static constexpr int SHORTFALL = {{ shortfall }}, GROUP = SPAN / 2, GROUPS_IN_PIECE = PIECE_K / GROUP;
  static constexpr int FRACTION_BITS = {{ scale_fraction_bits }}, SCALE_BIAS = (1 << 7 - FRACTION_BITS) - 1;
  u32 scales[GROUPS_IN_PIECE];

  // Gives one byte of `pair`, shifted and with `bias` added, in both halves. The codes' masks and rotations fill
  // the integer pipe. A dot product is one instruction on another, and a multiplication can read one half twice.
  static DEVICE u32 placed(u32 pair, u32 byte, int shift, u32 bias) {
    u32 both;
    asm("{ .reg .b32 sum; .reg .b16 low, high; dp4a.u32.u32 sum, %1, %2, %3; mov.b32 {low, high}, sum;"
        " mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(pair), "r"(1u << 8 * byte + shift), "r"(bias));
    return both;
  }

  DEVICE Dequantiser(u32 pair, u32 k) {
#pragma unroll
    for (int i = 0; i < GROUPS_IN_PIECE; ++i) {
      const u32 byte = k % SPAN / PIECE_K + i;
//% if in_type == "bf16"
      scales[i] = placed(pair, byte, 7 - FRACTION_BITS, power_of_two(126 - SHORTFALL - SCALE_BIAS));
//% elif scale_fraction_bits == 3
      scales[i] = placed(pair, byte, 7, 0);
//% else
      scales[i] = __byte_perm(pair, 0, 0x4440 + byte) << 23;
      asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(scales[i]) : "f"(__uint_as_float(scales[i])));
//% endif
    }
  }

  // A sign in bit 15 and the other three bits in 8 to 6 make a bf16 that is the code times 2^-126, subnormals included.
  // The format lays three pairs out so that a rotation puts them there. One product gathers the bits that are left.
  DEVICE u32 operator()(u32 word, int index) const {
    const u32 moved = index < 3 ? __funnelshift_r(word, word, 3 * index) : (word & 0x1B * BOTH) * 0x1084;
    const u32 scale = index * 8 < GROUP ? scales[0] : scales[GROUPS_IN_PIECE - 1];
//% if in_type == "bf16"
    return multiply_pair(moved & 0x81C0 * BOTH, scale);
//% else
    const u32 small = mask_and_set(moved << 3, 0x0E00 * BOTH, moved & SIGNS);
    return multiply_pair(multiply_pair(small, power_of_two(14)), scale);
//% endif
  }
};
