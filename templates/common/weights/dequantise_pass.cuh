// Dequantises a packed weight into workspace, in a launch of its own, for a dense kernel to multiply.
//% include "common/weights/dequantise.cuh"

constexpr int PASS_THREADS = {{ widen_threads }}, PASS_CHUNKS = {{ widen_chunks }};  // of 16 bytes, for each thread

// The copy's rows are `pitch` chunks apart, and end in zeros.
extern "C" __global__ void __launch_bounds__(PASS_THREADS)
widen_weight(const u8* data, int N, int K, uint4* to, int pitch EXTRA_PARAMETERS) {
  const PackedWeight weight(data, N, K);
  const u32 first = blockIdx.x * (PASS_THREADS * PASS_CHUNKS) + threadIdx.x, chunks = N * pitch;
  await_previous_kernel();
  uint4 values[PASS_CHUNKS];
#pragma unroll
  for (int i = 0; i < PASS_CHUNKS; ++i) {
    const u32 chunk = min(first + i * PASS_THREADS, chunks - 1), n = chunk / pitch, column = chunk % pitch;
    const int k = min(8 * column, K - 8), shift = column % WORD_REGISTERS * CODE_BITS;
    const uint4 codes = *weight.piece(n, k);
    const u16* scale = weight.scale(n, k);
//% if is_fp4
    const Dequantiser dequantiser(*scale * 0x10001, k);
    const auto dequantised = [&](u32 word) {
      const u32 small = dequantiser(8 * column < K ? word : 0, shift / CODE_BITS);
      return multiply_pair(small, power_of_two(Dequantiser::SHORTFALL));
    };
//% else
    const Dequantiser dequantiser(8 * column < K ? *scale * 0x10001 : 0,
                                  ZERO_POINTS ? scale[weight.pitch] * 0x10001 : 0);
    const auto dequantised = [&](u32 word) {
      return multiply_pair(dequantiser(word >> shift, 0), power_of_two(Dequantiser::SHORTFALL));
    };
//% endif
    values[i] = {dequantised(codes.x), dequantised(codes.y), dequantised(codes.z), dequantised(codes.w)};
  }
#pragma unroll
  for (int i = 0; i < PASS_CHUNKS; ++i)
    if (first + i * PASS_THREADS < chunks) to[first + i * PASS_THREADS] = values[i];
}
