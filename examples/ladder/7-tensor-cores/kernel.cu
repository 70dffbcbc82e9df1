// Each warp makes WM x WN of C with the tensor cores, 16 x 16 x 16 at a time. The tiles stay in bf16, padded and
// double-buffered as before, and go from global to shared memory without passing through registers.
#include <cuda_bf16.h>
#include <cuda_pipeline.h>
#include <mma.h>

using bf16 = __nv_bfloat16;
using namespace nvcuda::wmma;

struct Slice { bf16 a[BM][BK + 8], b[BK][BN + 8]; };

extern "C" __global__ void __launch_bounds__(THREADS)
gemm(const bf16* a, const bf16* b, bf16* c, int M, int N, int K) {
  extern __shared__ __align__(128) Slice slices[];
  const long long m0 = blockIdx.x * BM, n0 = blockIdx.y * BN;
  const int warp = threadIdx.x / 32, row = warp / (BN / WN) * WM, column = warp % (BN / WN) * WN;
  fragment<accumulator, 16, 16, 16, float> sums[WM / 16][WN / 16];
  for (auto& strip : sums)
    for (auto& sum : strip) fill_fragment(sum, 0);

  // Rows beyond M repeat the last one, and are never stored.
  const auto fetch = [&](Slice& to, long long k0) {
    for (int i = 8 * threadIdx.x; i < BM * BK; i += 8 * THREADS)
      __pipeline_memcpy_async(&to.a[i / BK][i % BK], a + min(m0 + i / BK, M - 1ll) * K + k0 + i % BK, 16);
    for (int i = 8 * threadIdx.x; i < BK * BN; i += 8 * THREADS)
      __pipeline_memcpy_async(&to.b[i / BN][i % BN], b + (k0 + i / BN) * N + n0 + i % BN, 16);
    __pipeline_commit();
  };

  fetch(slices[0], 0);
  for (int k0 = 0, side = 0; k0 < K; k0 += BK, side ^= 1) {
    __pipeline_wait_prior(0);
    __syncthreads();
    if (k0 + BK < K) fetch(slices[side ^ 1], k0 + BK);
#pragma unroll
    for (int k = 0; k < BK; k += 16) {
      fragment<matrix_a, 16, 16, 16, bf16, row_major> left[WM / 16];
      fragment<matrix_b, 16, 16, 16, bf16, row_major> right;
      for (int i = 0; i < WM / 16; ++i) load_matrix_sync(left[i], &slices[side].a[row + 16 * i][k], BK + 8);
      for (int j = 0; j < WN / 16; ++j) {
        load_matrix_sync(right, &slices[side].b[k][column + 16 * j], BN + 8);
        for (int i = 0; i < WM / 16; ++i) mma_sync(sums[i][j], left[i], right, sums[i][j]);
      }
    }
  }

  // A fragment's layout is hidden, so each passes through shared memory to be rounded.
  __syncthreads();
  float* patch = (float*)slices + 256 * warp;
#pragma unroll
  for (int i = 0; i < WM / 16; ++i)
#pragma unroll
    for (int j = 0; j < WN / 16; ++j) {
      store_matrix_sync(patch, sums[i][j], 16, mem_row_major);
      __syncwarp();
      for (int at = threadIdx.x % 32; at < 256; at += 32) {
        const long long m = m0 + row + 16 * i + at / 16, n = n0 + column + 16 * j + at % 16;
        if (m < M) c[m * N + n] = patch[at];
      }
      __syncwarp();
    }
}
