// The launch after a product that summed its operands as it ran. A row is right if its own norm explains its error.
// Only a block with any other row reads the operands again, for the squares that the whole allowance needs.
//% include "common/base.cuh"

constexpr int JUDGES = 256;

// Calls `use` with each of eight aligned values, and its place among them.
template <class Use> DEVICE void with_eight(const Element* first, Use use) {
  const uint4 loaded = *(const uint4*)first;
  const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) use(i, widen_half(words[i / 2], i % 2));
}

// Called by a whole block. Any others that do so write the same values.
DEVICE void find_usual_squares(const Element* b, i64 ldb, int N, int K, float* usual) {
  for (int k = 8 * threadIdx.x; k < K; k += 8 * JUDGES) {
    float sums[8] = {}, squares[8] = {};
#pragma unroll 8
    for (int n = 0; n < N; ++n) with_eight(b + n * ldb + k, [&](int i, float x) { sums[i] += x, squares[i] += x * x; });
#pragma unroll
    for (int i = 0; i < 8; ++i) usual[k + i] = usual_square(sums[i], squares[i]);
  }
  __syncthreads();
}

// Four blocks to an SM, so that all can start on the few SMs that the product leaves free.
extern "C" __global__ void __launch_bounds__(JUDGES, 4)
judge_rows(const Element* a, i64 lda, const Element* b, i64 ldb, int M, int N, int K, float2* checksums,
           float* expected, float* of_b, uint2* report) {
  const i64 row = (i64)JUDGES * blockIdx.x + threadIdx.x;
  await_previous_kernel();
  float2 found = {};
  float sum = 0;
  if (row < M) found = checksums[row], sum = expected[row], checksums[row] = {}, expected[row] = 0;
  const bool is_suspect = needs_judging(found, sum, N, K);
  if (!__syncthreads_or(is_suspect)) return;
  find_usual_squares(b, ldb, N, K, of_b);
  if (!is_suspect) return;
  float squares = 0;
  for (int k = 0; k < K; k += 8) with_eight(a + row * lda + k, [&](int i, float x) { squares += x * x * of_b[k + i]; });
  judge(row, found, {sum, squares}, N, K, report);
}
