// Makes test data and judges results. It shares no code with the templates, and uses no tensor core.
using u16 = unsigned short;
using u64 = unsigned long long;

#define FOR_EACH(i, count) \
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x)

__device__ float widen(u16 bits, int is_fp16) {
  float value = __uint_as_float((unsigned)bits << 16);
  if (is_fp16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ u16 narrow(float value, int is_fp16) {
  u16 bits;
  if (is_fp16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// SplitMix64's finaliser.
__device__ u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

template <class T> __device__ void add_to(T* total, T value) {
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0 && value != 0) atomicAdd(total, value);
}

extern "C" __global__ void fill_normal(u16* data, u64 count, u64 seed, float deviation, int is_fp16) {
  FOR_EACH(i, count) {
    const u64 bits = scramble(scramble(seed + 1) + i * 0x9E3779B97F4A7C15ull);
    const float radius = sqrtf(fabsf(2 * __logf(((bits >> 40) + 1) * 0x1p-24f)));
    data[i] = narrow(deviation * radius * __cosf((bits & 0xFFFFFF) * 0x1p-24f * 6.2831853f), is_fp16);
  }
}

// Changes if any element does: each is weighted by an odd number.
extern "C" __global__ void checksum(const u16* data, u64 count, u64* total) {
  u64 sum = 0;
  FOR_EACH(i, count) sum += data[i] * ((u64)(data + i) * 0x9E3779B97F4A7C15ull | 1);
  add_to(total, sum);
}

// The product in fp64. Each block of 256 threads makes 64 x 64 of it. Strides are in elements.
extern "C" __global__ void __launch_bounds__(256)
reference(const u16* a, const u16* b, float* c, u64 M, u64 N, u64 K, u64 a_m, u64 a_k, u64 b_n, u64 b_k, int is_fp16) {
  __shared__ double a_tile[16][65], b_tile[16][65];
  const u64 columns = (N + 63) / 64, m0 = blockIdx.x / columns * 64, n0 = blockIdx.x % columns * 64;
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  double sums[4][4] = {};
  for (u64 k0 = 0; k0 < K; k0 += 16) {
    for (int i = y; i < 64; i += 16) {
      const u64 k = k0 + x;
      a_tile[x][i] = k < K && m0 + i < M ? widen(a[(m0 + i) * a_m + k * a_k], is_fp16) : 0;
      b_tile[x][i] = k < K && n0 + i < N ? widen(b[(n0 + i) * b_n + k * b_k], is_fp16) : 0;
    }
    __syncthreads();
    for (int k = 0; k < 16; ++k)
      for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) sums[i][j] += a_tile[k][y + 16 * i] * b_tile[k][x + 16 * j];
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 4; ++j) {
      const u64 m = m0 + y + 16 * i, n = n0 + x + 16 * j;
      if (m < M && n < N) c[m * N + n] = (float)sums[i][j];
    }
}

struct Tally { u64 wrong, unwritten, last_wrong; double error_squares, reference_squares; };

extern "C" __global__ void compare(const u16* output, const float* expected, u64 count, float relative, float absolute,
                                   int poison, int is_fp16, Tally* total) {
  Tally tally = {};
  FOR_EACH(i, count) {
    const float want = expected[i], error = fabsf(widen(output[i], is_fp16) - want);
    if (!(error <= relative * fabsf(want) + absolute)) {  // written so that NaN fails
      ++tally.wrong;
      tally.last_wrong = i;
    }
    tally.unwritten += output[i] == poison;
    tally.error_squares += error * error;
    tally.reference_squares += want * want;
  }
  if (tally.wrong) atomicMax(&total->last_wrong, tally.last_wrong);
  add_to(&total->wrong, tally.wrong);
  add_to(&total->unwritten, tally.unwritten);
  add_to(&total->error_squares, tally.error_squares);
  add_to(&total->reference_squares, tally.reference_squares);
}
