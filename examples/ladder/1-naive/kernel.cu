// One thread for each element of C. A warp goes down a column, so its 32 loads of A touch 32 different lines.
#include <cuda_bf16.h>

using bf16 = __nv_bfloat16;

extern "C" __global__ void gemm(const bf16* a, const bf16* b, bf16* c, int M, int N, int K) {
  const long long m = blockIdx.x * ROWS + threadIdx.x, n = blockIdx.y * COLUMNS + threadIdx.y;
  if (m >= M || n >= N) return;
  float sum = 0;
  for (long long k = 0; k < K; ++k) sum += float(a[m * K + k]) * float(b[k * N + n]);
  c[m * N + n] = sum;
}
