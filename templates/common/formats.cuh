// The problem's types, and conversions between them and fp32.
//% set known = ("bf16", "f16", "e4m3", "e5m2", "s8", "tf32", "f32", "s32")
static_assert({{ (in_type in known and out_type in known) | int }}, "no conversion is written for one of these types");
constexpr int ELEMENT_BYTES = {{ element_bytes }}, OUT_BYTES = {{ out_bytes }};
// Whether the tensor cores sum only short runs of K, which are then added in fp32. On fp8 they keep fewer bits.
constexpr bool PROMOTES = {{ promotes }};
// Whether B is packed, and its scales with it.
constexpr bool PACKED = {{ packed }};

// The bits of an element of an operand, of C, and of the bias or addend.
using Element = u{{ 8 * element_bytes }};
using OutElement = u{{ 8 * out_bytes }};
using SideElement = {{ "u16" if side_type in ("f16", "bf16") else "u32" }};
using Accumulator = {{ "int" if sum_type == "s32" else "float" }};
using Quad = {{ "int4" if sum_type == "s32" else "float4" }};
#define ACCUMULATOR "{{ "r" if sum_type == "s32" else "f" }}"  // its constraint in asm
// What the tensor cores sum in. It differs from the accumulators where scales turn integer sums into floats.
using Part = {{ "int" if in_type == "s8" else "float" }};
#define PART "{{ "r" if in_type == "s8" else "f" }}"

DEVICE Quad operator+(Quad a, Quad b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

//% set conversions = ("widen", in_type, "Element"), ("widen_side", side_type, "SideElement")
//% for name, type, element in conversions if type in ("f16", "bf16", "f32")
DEVICE float {{ name }}({{ element }} bits) {
//% if type == "f16"
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
//% else
  return __uint_as_float((u32)bits{{ " << 16" if type == "bf16" }});
//% endif
}
//% endfor

// Two outputs as neighbours in memory, rounded to the nearest. fp8 saturates, and fills the low half.
DEVICE u32 round_pair(float low, float high) {
  u32 pair = 0;
//% if out_bytes == 1
  u16 bytes;
  asm("cvt.rn.satfinite.{{ out_type }}x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  pair = bytes;
//% elif out_bytes == 2
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.{{ out_type }}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
//% if out_type == "f16"
  asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %2; cvt.rn.f16.f32 high, %1; mov.b32 %0, {low, high}; }"
      : "=r"(pair) : "f"(high), "f"(low));
//% else
  const auto narrow = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  pair = narrow(low) | narrow(high) << 16;
//% endif
#endif
//% endif
  return pair;
}

// One 32-bit output.
DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE u32 bits_of(int value) { return value; }
