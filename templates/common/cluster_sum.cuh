// Adds up the patches of SPLIT blocks of a cluster, each of which has PATCHES in each of WARPS warps (sm_90).
// Every patch has an owner, to whose shared memory the others send theirs. The order of the sum is fixed.
template <int SPLIT, int WARPS, int PATCHES> struct ClusterSum {
  static constexpr int PATCH_BYTES = 32 * 16, LETTERS = SPLIT - 1;
  static constexpr int INBOX_BYTES = (WARPS * PATCHES + SPLIT - 1) / SPLIT * LETTERS * PATCH_BYTES;
  u32 inbox, barrier;
  u32 share, first_rank;  // this block is number `share` of the SPLIT whose ranks start at `first_rank`

  static DEVICE u32 number(int patch) { return patch * WARPS + threadIdx.x / 32; }
  DEVICE bool owns(int patch) const { return number(patch) % SPLIT == share; }
  DEVICE u32 letter(int patch, u32 index) const {
    return inbox + (number(patch) / SPLIT * LETTERS + index) * PATCH_BYTES + threadIdx.x % 32 * 16;
  }

  // Called by one thread, before a barrier over the cluster.
  DEVICE void initialise() const {
    barrier_initialise(barrier, 1);
    barrier_expect(barrier, (WARPS * PATCHES + SPLIT - 1 - share) / SPLIT * LETTERS * PATCH_BYTES);
  }

  DEVICE void send(int patch, float4 values) const {
    const u32 owner = number(patch) % SPLIT, rank = first_rank + owner;
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                 :: "r"(peer_address(letter(patch, share - (share > owner)), rank)), "r"(peer_address(barrier, rank)),
                    "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w) : "memory");
  }

  DEVICE void await_letters() const { barrier_wait(barrier, 0); }

  DEVICE float4 total(int patch, float4 sum) const {
#pragma unroll
    for (int index = 0; index < LETTERS; ++index) {
      float4 part;
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w) : "r"(letter(patch, index)));
      sum = sum + part;
    }
    return sum;
  }
};
