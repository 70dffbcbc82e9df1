// A block copies a tile of A and one of B into shared memory, so each load from global memory serves TILE threads.
#include <cuda_bf16.h>

using bf16 = __nv_bfloat16;

extern "C" __global__ void __launch_bounds__(TILE * TILE)
gemm(const bf16* a, const bf16* b, bf16* c, int M, int N, int K) {
  __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
  const int x = threadIdx.x, y = threadIdx.y;
  const long long m = blockIdx.x * TILE + y, n = blockIdx.y * TILE + x;
  float sum = 0;
  for (long long k0 = 0; k0 < K; k0 += TILE) {
    a_tile[y][x] = m < M && k0 + x < K ? float(a[m * K + k0 + x]) : 0;
    b_tile[y][x] = n < N && k0 + y < K ? float(b[(k0 + y) * N + n]) : 0;
    __syncthreads();
    for (int k = 0; k < TILE; ++k) sum += a_tile[y][k] * b_tile[k][x];
    __syncthreads();
  }
  if (m < M && n < N) c[m * N + n] = sum;
}
