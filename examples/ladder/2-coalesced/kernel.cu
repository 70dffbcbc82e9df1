// A warp now goes along a row. Its loads of B are neighbours, and all of it reads the same element of A.
#include <cuda_bf16.h>

using bf16 = __nv_bfloat16;

extern "C" __global__ void gemm(const bf16* a, const bf16* b, bf16* c, int M, int N, int K) {
  const long long m = blockIdx.x * ROWS + threadIdx.y, n = blockIdx.y * COLUMNS + threadIdx.x;
  if (m >= M || n >= N) return;
  float sum = 0;
  for (long long k = 0; k < K; ++k) sum += float(a[m * K + k]) * float(b[k * N + n]);
  c[m * N + n] = sum;
}
