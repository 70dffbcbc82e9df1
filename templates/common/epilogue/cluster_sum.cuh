// Sums a split of K inside a cluster, through the blocks' shared memory (sm_90).
//% include "common/schedule/pipeline.cuh"

// Waits for the first phase of a barrier that counts the bytes of other blocks' st.async. Those release at cluster
// scope, with which a wait's default scope, the block, does not pair. A plain acquire at cluster scope also empties
// L1, so from CUDA 12.8 a fence acquires shared memory alone.
DEVICE void await_peer_stores(u32 barrier) {
#define WAIT(order) \
  "{ .reg .pred done; RETRY: mbarrier.try_wait.parity." order \
  ".cluster.shared::cta.b64 done, [%0], 0; @!done bra RETRY; }"
#if CUDA_RELEASE >= 1208
  asm volatile(WAIT("relaxed") "fence.acquire.sync_restrict::shared::cluster.cluster;" :: "r"(barrier) : "memory");
#else
  asm volatile(WAIT("acquire") :: "r"(barrier) : "memory");
#endif
#undef WAIT
}

// Adds up the patches of SPLIT teams of a cluster, each of which has PATCHES in each of WARPS warps (sm_90).
// A block has TEAMS of them, each with whole warpgroups, and with shared memory TEAM_BYTES on from the last.
// Every patch has an owner, to whose shared memory the others send theirs. The sum is in rank order.
template <int SPLIT, int WARPS, int PATCHES, int TEAMS, int TEAM_BYTES> struct ClusterSum {
  static constexpr int PARTIAL_BYTES = 32 * 16, SENDERS = SPLIT - 1;
  static constexpr int INBOX_BYTES = (WARPS * PATCHES + SPLIT - 1) / SPLIT * SENDERS * PARTIAL_BYTES;
  static constexpr bool ONE_BLOCK = SPLIT == TEAMS;  // st.async is illegal outside a cluster
  u32 inbox, barrier;
  u32 share, first_rank;  // this team is number `share` of the SPLIT whose blocks' ranks start at `first_rank`

  static DEVICE u32 warp() { return TEAMS > 1 ? threadIdx.x / 32 % ((WARPS + 3) / 4 * 4) : threadIdx.x / 32; }
  static DEVICE u32 number(int patch) { return warp() * PATCHES + patch; }
  static DEVICE u32 owner(int patch) { return number(patch) % SPLIT; }
  DEVICE u32 partial_address(int patch, u32 index) const {
    return inbox + ((number(patch % SPLIT) / SPLIT + patch / SPLIT) * SENDERS + index) * PARTIAL_BYTES +
           threadIdx.x % 32 * 16;
  }

  // Called by one thread, before a barrier over the cluster.
  DEVICE void initialise() const {
    barrier_initialise(barrier, 1);
    barrier_expect(barrier, (WARPS * PATCHES + SPLIT - 1 - share) / SPLIT * SENDERS * PARTIAL_BYTES);
  }

  template <class Patches> DEVICE void send(const Accumulator* acc) const {
#pragma unroll
    for (int first = 0; first < SPLIT && first < PATCHES; ++first) {
      if (owner(first) == share) continue;
      const u32 rank = first_rank + owner(first) / TEAMS, across = (owner(first) % TEAMS - share % TEAMS) * TEAM_BYTES;
      const u32 local = partial_address(first, share - (share > owner(first))) + across,
                to = ONE_BLOCK ? local : peer_address(local, rank);
#pragma unroll
      for (int patch = first; patch < PATCHES; patch += SPLIT) {
        const Quad v = Patches::of(acc, patch);
#define STORE(instruction) \
  asm volatile(instruction :: "r"(to + patch / SPLIT * SENDERS * PARTIAL_BYTES), \
               "r"(ONE_BLOCK ? 0 : peer_address(barrier + across, rank)), \
               ACCUMULATOR(v.x), ACCUMULATOR(v.y), ACCUMULATOR(v.z), ACCUMULATOR(v.w) : "memory")
        if constexpr (ONE_BLOCK) STORE("st.shared.v4.b32 [%0], {%2, %3, %4, %5};");
        else STORE("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];");
#undef STORE
      }
    }
  }

  DEVICE void await_partial_sums() const {
    if constexpr (ONE_BLOCK) asm volatile("bar.sync 1, %0;" :: "n"(32 * WARPS * TEAMS) : "memory");
    else await_peer_stores(barrier);
  }

  DEVICE Quad total(int patch, Quad own) const {
    if constexpr (SPLIT == 1) return own;
    // Addition commutes, so the first two may be taken in either order, and adding to -0 changes no bit.
    constexpr Accumulator ZERO = -0.0f;
    Quad sum = SPLIT == 2 || share < 2 ? own : Quad{ZERO, ZERO, ZERO, ZERO};
#pragma unroll
    for (int index = 0; index < SENDERS; ++index) {
      Quad part;
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=" ACCUMULATOR(part.x), "=" ACCUMULATOR(part.y), "=" ACCUMULATOR(part.z), "=" ACCUMULATOR(part.w)
                   : "r"(partial_address(patch, index)));
      if (index > 1 && index == share) sum = sum + own;
      sum = sum + part;
    }
    return SENDERS > 1 && share == SENDERS ? sum + own : sum;
  }
};
