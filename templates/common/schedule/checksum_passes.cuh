// The launches before and after a checked product. A row of sums should add up to that row of A times B's sums over N.
//% include "common/base.cuh"

// A 16-bit operand as lines along K, which are A's rows or B's columns. `ld` is the stride of the outer side.
template <bool MN_MAJOR> struct Lines {
  struct alignas(16) Eight { Element values[8]; };
  const Element* data;
  i64 ld;
  int count, K;

  // From `k` on, which eight divides, with zeros beyond the edges.
  DEVICE Eight eight(int line, int k) const {
    if (!MN_MAJOR && ((u64)data | 2 * ld | 2 * K) % 16 == 0)
      return line < count && k < K ? *(const Eight*)(data + line * ld + k) : Eight{};
    Eight found = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (line < count && k + i < K) found.values[i] = data[MN_MAJOR ? (k + i) * ld + line : line * ld + k + i];
    return found;
  }
};

// Adds each of 16 values over the lanes that are a multiple of APART apart, and then over the warps.
// Thread `16 * lane + i` gets the total of value i, for each of the first APART lanes.
template <int WARPS, int APART> DEVICE float block_total(float (&values)[16]) {
  __shared__ float of_warps[WARPS][16 * APART];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
#pragma unroll
    for (int distance = 16; distance >= APART; distance /= 2) values[i] += __shfl_xor_sync(~0u, values[i], distance);
    if (threadIdx.x % 32 < APART) of_warps[threadIdx.x / 32][threadIdx.x % 32 * 16 + i] = values[i];
  }
  __syncthreads();
  float total = 0;
  for (int warp = 0; warp < WARPS && threadIdx.x < 16 * APART; ++warp) total += of_warps[warp][threadIdx.x];
  return total;
}

// For each K, gives B's sum over N and the sum of its squares. A block takes 32 of K.
extern "C" __global__ void __launch_bounds__(1024)
sum_columns(const Element* b_data, i64 ldb, int, int N, int K, float* of_b) {
  const Lines<{{ b_mn_major }}> b{b_data, ldb, N, K};
  const int k = 32 * blockIdx.x + threadIdx.x % 4 * 8;
  await_previous_kernel();
  float totals[16] = {};
  for (int first = threadIdx.x / 4; first < N; first += 4 * 256) {
    decltype(b)::Eight loaded[4];
#pragma unroll
    for (int turn = 0; turn < 4; ++turn) loaded[turn] = b.eight(first + 256 * turn, k);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float value = widen(loaded[i / 8].values[i % 8]);
      totals[i % 8 * 2] += value, totals[i % 8 * 2 + 1] += value * value;
    }
  }
  const float total = block_total<32, 4>(totals);
  if (threadIdx.x < 64) of_b[64ll * blockIdx.x + threadIdx.x] = total;
}

// A block takes eight rows.
extern "C" __global__ void __launch_bounds__(256)
check_rows(const Element* a_data, i64 lda, int M, int N, int K, const float4* of_b, float2* checksums, uint2* report) {
  const Lines<{{ a_mn_major }}> a{a_data, lda, M, K};
  await_previous_kernel();
  float totals[16] = {};
  for (int k = 8 * threadIdx.x; k < K; k += 8 * 256) {
    decltype(a)::Eight loaded[8];
#pragma unroll
    for (int row = 0; row < 8; ++row) loaded[row] = a.eight(8 * blockIdx.x + row, k);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      float4 b = of_b[k / 2 + pair];
      b.y = usual_square(b.x, b.y), b.w = usual_square(b.z, b.w);
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        const float x = widen(loaded[row].values[2 * pair]), y = widen(loaded[row].values[2 * pair + 1]);
        totals[2 * row] += x * b.x + y * b.z, totals[2 * row + 1] += x * x * b.y + y * y * b.w;
      }
    }
  }
  const float expected = block_total<8, 1>(totals), usual_squares = __shfl_down_sync(~0u, expected, 1);
  const int row = 8 * blockIdx.x + threadIdx.x / 2;
  if (threadIdx.x >= 16 || threadIdx.x % 2 || row >= M) return;
  judge(row, checksums[row], {expected, usual_squares}, N, K, report);
  checksums[row] = {};
}
