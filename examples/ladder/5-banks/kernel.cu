// Transposing A makes a warp write down a column of its tile, and so to one bank of shared memory. There are two cures.
// Padding shifts each row by four banks. A swizzle permutes each row's groups of four, and takes no memory.
#include <cuda_bf16.h>

using bf16 = __nv_bfloat16;

constexpr int ACROSS = BN / TN;  // the threads side by side, whose columns interleave

enum Banks { padded, swizzled };
constexpr int PITCH = BANKS == padded ? BM + 4 : BM;
__device__ int place(int k, int m) { return k * PITCH + (BANKS == swizzled ? m ^ k % 8 * 4 : m); }

extern "C" __global__ void __launch_bounds__(THREADS)
gemm(const bf16* a, const bf16* b, bf16* c, int M, int N, int K) {
  __shared__ __align__(16) float a_tile[BK * PITCH], b_tile[BK][BN];
  const long long m0 = blockIdx.x * BM, n0 = blockIdx.y * BN;
  const int row = threadIdx.x / ACROSS * TM, column = threadIdx.x % ACROSS;
  float sums[TM][TN] = {};
  for (long long k0 = 0; k0 < K; k0 += BK) {
    for (int turn = 0; turn < BM * BK / THREADS; ++turn) {
      const int i = turn * THREADS + threadIdx.x, m = i / BK, k = i % BK;
      a_tile[place(k, m)] = m0 + m < M && k0 + k < K ? float(a[(m0 + m) * K + k0 + k]) : 0;
    }
    for (int turn = 0; turn < BN * BK / THREADS; ++turn) {
      const int i = turn * THREADS + threadIdx.x, k = i / BN, n = i % BN;
      b_tile[k][n] = n0 + n < N && k0 + k < K ? float(b[(k0 + k) * N + n0 + n]) : 0;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < BK; ++k) {
      __align__(16) float left[TM];
      for (int i = 0; i < TM; i += 4) (float4&)left[i] = (float4&)a_tile[place(k, row + i)];
      for (int j = 0; j < TN; ++j)
        for (int i = 0; i < TM; ++i) sums[i][j] += left[i] * b_tile[k][column + j * ACROSS];
    }
    __syncthreads();
  }
  for (int i = 0; i < TM; ++i)
    for (int j = 0; j < TN; ++j) {
      const long long m = m0 + row + i, n = n0 + column + j * ACROSS;
      if (m < M && n < N) c[m * N + n] = sums[i][j];
    }
}
