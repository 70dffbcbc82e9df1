// Works out what the rows' sums should be while the product runs, on the producer's three idle warps.
// A block takes 32 of K at a time: it sums B over N, and adds each row of A times those sums to the row's total.
// At the power cap every instruction here slows the product, so squares are left to checksum_suspects.cuh.
//% include "common/base.cuh"

// Read anew each time, so that the compiler does not keep what follows from it in the warps' 40 registers.
DEVICE int fresh_lane() { int lane; asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane)); return lane; }
DEVICE int idle_warp() { return __shfl_sync(~0u, (int)threadIdx.x % 128 / 32 - 1, 0); }

// Reads a K-major operand's lines in order, as the product does, so that many are in L2. The warps take turns of TURN
// lines. A load gives four lanes 32 values of a line.
struct Strip {
  static constexpr int WARPS = 3, LOADS = {{ sums_beside }}, TURN = 8 * LOADS;
  const Element* next;
  const int ld;  // it fits, since an operand that is summed here has hundreds of lines
  int left;  // lines from the warp's next one on
  u32 words[LOADS][4];

  // A lane whose Ks do not exist reads the line's first ones.
  DEVICE Strip(const Element* data, int ld, int lines, int k, int K)
      : next(data + first_line() * (i64)ld + (k < K ? k : 0)), ld(ld), left(lines - idle_warp() * TURN) {}

  static DEVICE int first_line() { return idle_warp() * TURN + fresh_lane() / 4u; }

  // With 64-bit strides in plain C++, the product takes 2% more cycles.
  DEVICE const Element* after(int lines) const {
    const Element* at;
    asm volatile("mad.wide.s32 %0, %1, %2, %3;" : "=l"(at) : "r"(ld), "r"(2 * lines), "l"(next));
    return at;
  }

  // The hint fetches the neighbouring blocks' values too.
  DEVICE void fetch(int i) {
    asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[i][0]), "=r"(words[i][1]), "=r"(words[i][2]), "=r"(words[i][3])
                 : "l"(i ? after(8 * i) : next));
  }

  // Returns whether there were lines left. Those beyond the last are zeros.
  DEVICE bool load() {
    if (left <= 0) return false;
    if (left >= TURN) {
#pragma unroll
      for (int i = 0; i < LOADS; ++i) fetch(i);
    } else {
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        words[i][0] = words[i][1] = words[i][2] = words[i][3] = 0;
        if (8 * i + fresh_lane() / 4u < left) fetch(i);
      }
    }
    left -= WARPS * TURN, next = after(WARPS * TURN);
    return true;
  }

  DEVICE float at(int load, int k) const { return widen_half(words[load][k / 2], k % 2); }
};

// Gives B's sums over N for the lane's eight Ks. The warps meet in `of_b`.
DEVICE void sum_over_n(const Element* b, i64 ldb, int N, int K, int k, float* of_b, float (&sums)[8]) {
#pragma unroll 1
  for (Strip strip(b, ldb, N, k, K); strip.load();) {
#pragma unroll
    for (int i = 0; i < 8 * Strip::LOADS; ++i) sums[i % 8] += strip.at(i / 8, i % 8);
  }
  const auto of_four = [&](int i) {
    return traded<8>(traded<4>(sums[i], sums[i + 1]), traded<4>(sums[i + 2], sums[i + 3]));
  };
  const int lane = fresh_lane();
  float* parts = of_b + (k + lane / 4u) * (i64)Strip::WARPS;
  parts[idle_warp()] = traded<16>(of_four(0), of_four(4));
  asm volatile("bar.sync 10, %0;" :: "n"(32 * Strip::WARPS) : "memory");
  const float total = k < K ? parts[0] + parts[1] + parts[2] : 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = __shfl_sync(~0u, total, lane % 4u + 4 * i);
}

DEVICE void add_rows(const Element* a, i64 lda, int M, int K, int k, const float (&sums)[8], float* expected) {
  expected += Strip::first_line() + fresh_lane() % 4u / 2 * 8;
#pragma unroll 1
  for (Strip strip(a, lda, M, k, K); strip.load(); expected += Strip::WARPS * Strip::TURN) {
    const auto line = [&](int load) {
      float sum = strip.at(load, 0) * sums[0];
#pragma unroll
      for (int i = 1; i < 8; ++i) sum += strip.at(load, i) * sums[i];
      return sum;
    };
#pragma unroll
    for (int load = 0; load < Strip::LOADS; load += 2) {
      const float half = traded<2>(line(load), line(load + 1));
      add_if(threadIdx.x % 2, expected + 8 * load, half + __shfl_xor_sync(~0u, half, 1));
    }
  }
}

// Eight divides K. `expected` has a zero for each row, up to a multiple of 32. `of_b` has room for each warp's sums.
DEVICE void sum_beside(const Element* a, i64 lda, const Element* b, i64 ldb, int M, int N, int K, float* expected,
                       float* of_b) {
  await_previous_kernel();
  for (int first = 32 * blockIdx.x; first < K; first += 32 * gridDim.x) {
    float sums[8] = {};
    sum_over_n(b, ldb, N, K, first + fresh_lane() % 4u * 8, of_b, sums);
    add_rows(a, lda, M, K, first + fresh_lane() % 4u * 8, sums, expected);
  }
}
