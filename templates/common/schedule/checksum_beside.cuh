// Works out what the rows' checksums should be while the product runs, on the producer's three idle warps.
// A block takes 32 of K at a time: it sums B over N, and adds each row of A times those sums to the row's total.
//% include "common/base.cuh"

// Reads a warp's third of a K-major operand's lines, 32 to a turn. A load gives eight lanes 32 values of a line.
// A load waits behind the product's own, so as many are in flight as the warps' 40 registers hold.
struct Strip {
  static constexpr int WARPS = 3, LOADS = 8, TURN = 4 * LOADS;
  const Element* next;
  const i64 ld;
  int first, left;  // the lane's first line, and the warp's lines from the lane's next one on
  u32 words[LOADS][2];

  // Beyond K or the last line, a lane's values are zeros.
  DEVICE Strip(const Element* data, i64 ld, int lines, int k, int K) : ld(ld) {
    const int share = (lines + WARPS * TURN - 1u) / (WARPS * TURN) * TURN, start = (threadIdx.x % 128 / 32 - 1) * share;
    first = start + threadIdx.x % 32 / 8, left = k < K ? min(start + share, lines) - first : 0;
    next = data + first * ld + k;
  }

  // Returns whether there were lines left. That branch keeps ptxas from moving uses between the loads.
  DEVICE bool load() {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      words[i][0] = words[i][1] = 0;
      if (4 * i < left)  // the hint fetches the neighbouring blocks' values too
        asm volatile("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];" : "=r"(words[i][0]), "=r"(words[i][1]) : "l"(next));
      next += 4 * ld;
      asm volatile("" : "+l"(next));  // or the compiler keeps a pointer for each load, and spills them
    }
    left -= TURN;
    return __any_sync(~0u, left > -TURN);
  }

  DEVICE float at(int load, int k) const { return widen(words[load][k / 2] >> k % 2 * 16); }
};

// For each of the lane's four Ks, gives B's sum over N and its `usual_square`. The warps meet in `of_b`.
DEVICE void sum_over_n(const Element* b, i64 ldb, int N, int K, int k, float2* of_b, float2 (&sums)[4]) {
#pragma unroll 1
  for (Strip strip(b, ldb, N, k, K); strip.load();) {
#pragma unroll
    for (int i = 0; i < 4 * Strip::LOADS; ++i) {
      const float value = strip.at(i / 4, i % 4);
      sums[i % 4].x += value, sums[i % 4].y += value * value;
    }
  }
  const int lane = threadIdx.x % 32;
  float2* parts = of_b + (k + lane / 8) * (i64)Strip::WARPS;
  parts[threadIdx.x % 128 / 32 - 1] = {traded<16>(traded<8>(sums[0].x, sums[1].x), traded<8>(sums[2].x, sums[3].x)),
                                       traded<16>(traded<8>(sums[0].y, sums[1].y), traded<8>(sums[2].y, sums[3].y))};
  asm volatile("bar.sync 10, %0;" :: "n"(32 * Strip::WARPS) : "memory");
  const float total = parts[0].x + parts[1].x + parts[2].x;
  const float usual = usual_square(total, parts[0].y + parts[1].y + parts[2].y);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums[i] = {__shfl_sync(~0u, total, lane % 8 + 8 * i), __shfl_sync(~0u, usual, lane % 8 + 8 * i)};
}

DEVICE void add_rows(const Element* a, i64 lda, int M, int K, int k, const float2 (&sums)[4], float* expected) {
  Strip strip(a, lda, M, k, K);
  expected += 2ll * strip.first + threadIdx.x % 8 / 2 * 8 + threadIdx.x % 2;
#pragma unroll 1
  for (; strip.load(); expected += 2 * Strip::TURN) {
    const auto line = [&](int load) {
      float sum = 0, squares = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value = strip.at(load, i);
        sum += value * sums[i].x, squares += value * value * sums[i].y;
      }
      return traded<1>(sum, squares);
    };
#pragma unroll
    for (int load = 0; load < Strip::LOADS; load += 4) {
      const float own = traded<4>(traded<2>(line(load), line(load + 1)), traded<2>(line(load + 2), line(load + 3)));
      atomicAdd(expected + 8 * load, own);
    }
  }
}

// Four divides K. `expected` has a pair of zeros for each row, up to a multiple of 32. `of_b` has each warp's sums.
DEVICE void sum_beside(const Element* a, i64 lda, const Element* b, i64 ldb, int M, int N, int K, float* expected,
                       float2* of_b) {
  await_previous_kernel();
  for (int k = 32 * blockIdx.x + threadIdx.x % 8 * 4; k / 32 * 32 < K; k += 32 * gridDim.x) {
    float2 sums[4] = {};
    sum_over_n(b, ldb, N, K, k, of_b, sums);
    add_rows(a, lda, M, K, k, sums, expected);
  }
}

extern "C" __global__ void __launch_bounds__(256)
judge_rows(int M, int N, int K, float2* checksums, float2* expected, uint2* report) {
  const i64 row = 256ll * blockIdx.x + threadIdx.x;
  await_previous_kernel();
  if (row >= M) return;
  judge(row, checksums[row], expected[row], N, K, report);
  checksums[row] = expected[row] = {};
}
