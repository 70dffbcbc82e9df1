// The next slice is on its way from global memory while this one is multiplied. With two tiles of each operand,
// one is written while the other is read, and a slice needs only one barrier.
#include <cuda_bf16.h>

using bf16 = __nv_bfloat16;

constexpr int ACROSS = BN / TN;  // the threads side by side, whose columns interleave
constexpr int A_LOADS = BM * BK / THREADS, B_LOADS = BN * BK / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS)
gemm(const bf16* a, const bf16* b, bf16* c, int M, int N, int K) {
  __shared__ __align__(16) float a_tiles[2][BK][BM + 4], b_tiles[2][BK][BN];
  const long long m0 = blockIdx.x * BM, n0 = blockIdx.y * BN;
  const int row = threadIdx.x / ACROSS * TM, column = threadIdx.x % ACROSS;
  float sums[TM][TN] = {};
  bf16 next_a[A_LOADS], next_b[B_LOADS];

  const auto fetch = [&](long long k0) {
    for (int turn = 0; turn < A_LOADS; ++turn) {
      const int i = turn * THREADS + threadIdx.x, m = i / BK, k = i % BK;
      next_a[turn] = m0 + m < M && k0 + k < K ? a[(m0 + m) * K + k0 + k] : bf16(0.f);
    }
    for (int turn = 0; turn < B_LOADS; ++turn) {
      const int i = turn * THREADS + threadIdx.x, k = i / BN, n = i % BN;
      next_b[turn] = n0 + n < N && k0 + k < K ? b[(k0 + k) * N + n0 + n] : bf16(0.f);
    }
  };

  fetch(0);
  for (int k0 = 0, side = 0; k0 < K; k0 += BK, side ^= 1) {
    for (int turn = 0, i = threadIdx.x; turn < A_LOADS; ++turn, i += THREADS)
      a_tiles[side][i % BK][i / BK] = next_a[turn];
    for (int turn = 0, i = threadIdx.x; turn < B_LOADS; ++turn, i += THREADS)
      b_tiles[side][i / BN][i % BN] = next_b[turn];
    __syncthreads();
    fetch(k0 + BK);
#pragma unroll
    for (int k = 0; k < BK; ++k) {
      __align__(16) float left[TM];
      for (int i = 0; i < TM; i += 4) (float4&)left[i] = (float4&)a_tiles[side][k][row + i];
      for (int j = 0; j < TN; ++j)
        for (int i = 0; i < TM; ++i) sums[i][j] += left[i] * b_tiles[side][k][column + j * ACROSS];
    }
  }
  for (int i = 0; i < TM; ++i)
    for (int j = 0; j < TN; ++j) {
      const long long m = m0 + row + i, n = n0 + column + j * ACROSS;
      if (m < M && n < N) c[m * N + n] = sums[i][j];
    }
}
