// An RMS norm of bf16 A inside the main loop (sm_90). Each stage is multiplied by the norm's weight where it lies, and
// its squares are added up on the way. A row's factor is applied to its sums afterwards, so A is read only once.
//% include "common/epilogue/cluster_sum.cuh"

// A's tile is ROWS by DEPTH, in panels of WIDTH bytes, and a team of THREADS works on it. K is shared out as in
// ClusterSum. Each share has a barrier and a table in shared memory, to which every share sends its rows' squares.
template <int ROWS, int DEPTH, int WIDTH, int THREADS, int SHARES, int TEAMS, int TEAM_BYTES> struct RowNorm {
  static constexpr int CHUNKS = DEPTH / 8, ROWS_AT_ONCE = THREADS / CHUNKS;
  static constexpr int TURNS = (ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE, TABLE_BYTES = SHARES * ROWS * 4;
  static constexpr int BYTES = 8 + TABLE_BYTES;
  static constexpr bool ONE_BLOCK = SHARES == TEAMS;
  static_assert(32 % CHUNKS == 0, "a row of the tile must lie within a warp");
  u32 barrier, share, first_rank;
  const Element* weight;
  float epsilon;
  int M, K, k;
  uint4 ahead;
  float squares[TURNS];

  static DEVICE u32 chunk() { return threadIdx.x % CHUNKS; }
  static DEVICE int row(int turn) { return threadIdx.x % THREADS / CHUNKS + turn * ROWS_AT_ONCE; }
  DEVICE u32 entry(u32 from, u32 row) const { return barrier + 8 + (from * ROWS + row) * 4; }

  // Called by one thread, before a barrier over the cluster.
  DEVICE void initialise() const {
    if constexpr (ONE_BLOCK) return;
    barrier_initialise(barrier, 1);
    barrier_expect(barrier, TABLE_BYTES);
  }

  // The weight is loaded only one stage ahead, which hides the cache's latency but not that of memory.
  DEVICE void start(int k_end) {
    for (u32 later = k + 64 * (threadIdx.x % THREADS); later < min(k_end, K); later += 64 * THREADS)
      asm volatile("prefetch.global.L1 [%0];" :: "l"(weight + later));
    fetch();
  }

  DEVICE void fetch() {
    ahead = k + 8 * chunk() < K ? *(const uint4*)(weight + k + 8 * chunk()) : uint4{};
    k += DEPTH;
  }

  // Called by the whole team for each stage, between its arrival and its products.
  DEVICE void apply(u32 tile) {
    const u32 weights[4] = {ahead.x, ahead.y, ahead.z, ahead.w};
    fetch();
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (row(turn) >= min(ROWS, M)) continue;
      const u32 plain = row(turn) * WIDTH + 16 * chunk() % WIDTH;
      const u32 at = tile + 16 * chunk() / WIDTH * ROWS * WIDTH + (plain ^ (plain >> 7) % (WIDTH / 16) << 4);
      u32 x[4];
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(at) : "memory");
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = __uint_as_float(x[i] << 16), high = __uint_as_float(x[i] & 0xFFFF0000);
        squares[turn] = fmaf(high, high, fmaf(low, low, squares[turn]));
        asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x[i]) : "r"(weights[i]));
      }
      asm volatile("st.shared.v4.b32 [%4], {%0, %1, %2, %3};"
                   :: "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(at) : "memory");
    }
    // wgmma reads through the async proxy. ClusterSum has barrier 1, and each team one of the next.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("bar.sync %0, %1;" :: "r"(2 + share % TEAMS), "n"(THREADS) : "memory");
  }

  // Called by every team, once the cluster's blocks are known to have started.
  DEVICE void send() {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
#pragma unroll
      for (int distance = CHUNKS / 2; distance; distance /= 2)
        squares[turn] += __shfl_xor_sync(~0u, squares[turn], distance);
      for (u32 to = chunk(); to < SHARES && row(turn) < ROWS; to += CHUNKS) {
        const u32 across = (to % TEAMS - share % TEAMS) * TEAM_BYTES, rank = first_rank + to / TEAMS;
        const u32 at = entry(share, row(turn)) + across;
        if constexpr (ONE_BLOCK) asm volatile("st.shared.b32 [%0], %1;" :: "r"(at), "f"(squares[turn]) : "memory");
        else asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                          :: "r"(peer_address(at, rank)), "r"(__float_as_uint(squares[turn])),
                             "r"(peer_address(barrier + across, rank)) : "memory");
      }
      __syncwarp();
    }
    if constexpr (ONE_BLOCK) asm volatile("bar.sync %0, %1;" :: "n"(2 + TEAMS), "n"(THREADS * TEAMS) : "memory");
  }

  DEVICE void await_squares() const {
    if constexpr (!ONE_BLOCK) await_peer_stores(barrier);
  }

  // Applies the factors of a swapped patch's two rows of A.
  DEVICE Quad scaled(int patch, Quad sums) const {
    float even = 0, odd = 0;
#pragma unroll
    for (int from = 0; from < SHARES; ++from) {
      float2 part;
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                   : "=f"(part.x), "=f"(part.y) : "r"(entry(from, 8 * patch + threadIdx.x % 4 * 2)));
      even += part.x, odd += part.y;
    }
    even = rsqrtf(__fdividef(even, K) + epsilon), odd = rsqrtf(__fdividef(odd, K) + epsilon);
    return {sums.x * even, sums.y * odd, sums.z * even, sums.w * odd};
  }
};
