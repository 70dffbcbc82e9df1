// Normalises A's rows into workspace, in a launch of its own, for a kernel that knows nothing of the prologue.
//% include "common/base.cuh"

constexpr int NORM_THREADS = {{ norm_threads }};
struct alignas(16) NormChunk { Element values[8]; };

DEVICE Element round_element(float value) {
//% if in_type == "f16"
  Element bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
//% else
  const u32 bits = __float_as_uint(value);  // sm_75 has no instruction for it
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
//% endif
}

// A block takes a row, and reads it twice. The second time it is in the cache.
extern "C" __global__ void __launch_bounds__(NORM_THREADS)
normalise(const Element* a, i64 lda, NormChunk* to, int K, const NormChunk* weight, float epsilon) {
  __shared__ float of_warps[NORM_THREADS / 32];
  const NormChunk* row = (const NormChunk*)(a + blockIdx.x * lda);
  const int chunks = K / 8;
  await_previous_kernel();
  float squares = 0;
  for (int chunk = threadIdx.x; chunk < chunks; chunk += NORM_THREADS) {
    asm volatile("prefetch.global.L1 [%0];" :: "l"(weight + chunk));
    const NormChunk x = row[chunk];
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(widen(x.values[i]), widen(x.values[i]), squares);
  }
#pragma unroll
  for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = squares;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < NORM_THREADS / 32; ++warp) total += of_warps[warp];
  const float factor = rsqrtf(__fdividef(total, K) + epsilon);
  for (int chunk = threadIdx.x; chunk < chunks; chunk += NORM_THREADS) {
    NormChunk x = row[chunk];
    const NormChunk weights = weight[chunk];
#pragma unroll
    for (int i = 0; i < 8; ++i) x.values[i] = round_element(widen(x.values[i]) * factor * widen(weights.values[i]));
    to[(i64)blockIdx.x * chunks + chunk] = x;
  }
}
