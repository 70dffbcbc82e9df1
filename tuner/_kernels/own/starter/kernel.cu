// C[M,N] = A[M,K] B[K,N], with B stored [N,K]. A block makes TILE x TILE of C, and a thread ROWS_EACH of one column.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#ifdef GEMM_DTYPE_BF16
using Element = __nv_bfloat16;
#else
using Element = __half;
#endif

extern "C" __global__ void __launch_bounds__(TILE * THREAD_ROWS)
gemm(const Element* a, const Element* b, Element* c, int M, int N, int K) {
  // The extra column puts neighbouring rows in different banks.
  __shared__ float a_tile[TILE][DEPTH + 1], b_tile[TILE][DEPTH + 1];
  const long long m0 = blockIdx.x * TILE, n0 = blockIdx.y * TILE;
  float sums[ROWS_EACH] = {};

  for (int k0 = 0; k0 < K; k0 += DEPTH) {
    // Whatever lies beyond an edge is loaded as zero.
    for (int i = threadIdx.y * TILE + threadIdx.x; i < TILE * DEPTH; i += TILE * THREAD_ROWS) {
      const int row = i / DEPTH, k = k0 + i % DEPTH;
      a_tile[row][i % DEPTH] = m0 + row < M && k < K ? float(a[(m0 + row) * K + k]) : 0;
      b_tile[row][i % DEPTH] = n0 + row < N && k < K ? float(b[(n0 + row) * K + k]) : 0;
    }
    __syncthreads();  // the tiles are whole
    for (int k = 0; k < DEPTH; ++k)
      for (int i = 0; i < ROWS_EACH; ++i) sums[i] += a_tile[threadIdx.y * ROWS_EACH + i][k] * b_tile[threadIdx.x][k];
    __syncthreads();  // every thread has read them
  }

  for (int i = 0; i < ROWS_EACH; ++i) {
    const long long m = m0 + threadIdx.y * ROWS_EACH + i, n = n0 + threadIdx.x;
    if (m < M && n < N) c[m * N + n] = Element(sums[i]);
  }
}
