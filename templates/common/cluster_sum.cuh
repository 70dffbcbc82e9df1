// Adds up the patches of SPLIT blocks of a cluster, each of which has PATCHES in each of WARPS warps (sm_90).
// Every patch has an owner, to whose shared memory the others send theirs. The sum is in rank order.
template <int SPLIT, int WARPS, int PATCHES> struct ClusterSum {
  static constexpr int PATCH_BYTES = 32 * 16, LETTERS = SPLIT - 1;
  static constexpr int INBOX_BYTES = (WARPS * PATCHES + SPLIT - 1) / SPLIT * LETTERS * PATCH_BYTES;
  u32 inbox, barrier;
  u32 share, first_rank;  // this block is number `share` of the SPLIT whose ranks start at `first_rank`

  static DEVICE u32 number(int patch) { return threadIdx.x / 32 * PATCHES + patch; }
  static DEVICE u32 owner(int patch) { return number(patch) % SPLIT; }
  DEVICE u32 letter(int patch, u32 index) const {
    return inbox + ((number(patch % SPLIT) / SPLIT + patch / SPLIT) * LETTERS + index) * PATCH_BYTES + threadIdx.x % 32 * 16;
  }

  // Called by one thread, before a barrier over the cluster.
  DEVICE void initialise() const {
    barrier_initialise(barrier, 1);
    barrier_expect(barrier, (WARPS * PATCHES + SPLIT - 1 - share) / SPLIT * LETTERS * PATCH_BYTES);
  }

  template <class Patches> DEVICE void send(const float* acc) const {
#pragma unroll
    for (int first = 0; first < SPLIT && first < PATCHES; ++first) {
      if (owner(first) == share) continue;
      const u32 rank = first_rank + owner(first), to = peer_address(letter(first, share - (share > owner(first))), rank);
#pragma unroll
      for (int patch = first; patch < PATCHES; patch += SPLIT) {
        const float4 v = Patches::of(acc, patch);
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                     :: "r"(to + patch / SPLIT * LETTERS * PATCH_BYTES), "r"(peer_address(barrier, rank)),
                        "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
      }
    }
  }

  DEVICE void await_letters() const { barrier_wait(barrier, 0); }

  DEVICE float4 total(int patch, float4 own) const {
    if constexpr (SPLIT == 1) return own;
    // Addition commutes, so the first two may be taken in either order, and adding to -0 changes no bit.
    float4 sum = SPLIT == 2 || share < 2 ? own : float4{-0.0f, -0.0f, -0.0f, -0.0f};
#pragma unroll
    for (int index = 0; index < LETTERS; ++index) {
      float4 part;
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w) : "r"(letter(patch, index)));
      if (index > 1 && index == share) sum = sum + own;
      sum = sum + part;
    }
    return LETTERS > 1 && share == LETTERS ? sum + own : sum;
  }
};
