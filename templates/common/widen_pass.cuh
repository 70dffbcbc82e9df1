// Widens a packed weight into workspace, in a launch of its own, for a dense kernel to multiply.
//% include "common/widen.cuh"

constexpr int WIDEN_THREADS = {{ widen_threads }}, WIDEN_CHUNKS = {{ widen_chunks }};  // of 16 bytes, for each thread

// The copy's rows are `pitch` chunks apart, and end in zeros.
extern "C" __global__ void __launch_bounds__(WIDEN_THREADS)
widen_weight(const u8* data, int N, int K, uint4* to, int pitch EXTRA_PARAMETERS) {
  const PackedWeight weight(data, N, K);
  const u32 first = blockIdx.x * (WIDEN_THREADS * WIDEN_CHUNKS) + threadIdx.x, chunks = N * pitch;
  await_previous_kernel();
  uint4 values[WIDEN_CHUNKS];
#pragma unroll
  for (int i = 0; i < WIDEN_CHUNKS; ++i) {
    const u32 chunk = min(first + i * WIDEN_THREADS, chunks - 1), n = chunk / pitch, column = chunk % pitch;
    const int k = min(8 * column, K - 8), shift = column % WORD_REGISTERS * CODE_BITS;
    const uint4 codes = *weight.piece(n, k);
    const u16* scale = weight.scale(n, k);
    const Widener widener(8 * column < K ? *scale * 0x10001 : 0, ZERO_POINTS ? scale[weight.pitch] * 0x10001 : 0);
    const auto widened = [&](u32 word) { return multiply_pair(widener(word >> shift, 0), power_of_two(Widener::SHORTFALL)); };
    values[i] = {widened(codes.x), widened(codes.y), widened(codes.z), widened(codes.w)};
  }
#pragma unroll
  for (int i = 0; i < WIDEN_CHUNKS; ++i)
    if (first + i * WIDEN_THREADS < chunks) to[first + i * WIDEN_THREADS] = values[i];
}
