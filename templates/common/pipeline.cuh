// Clusters, and the ring of shared-memory stages between a TMA producer and its consumers (sm_90).
DEVICE u32 cluster_rank() { u32 rank; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank)); return rank; }
// Says that this block has started. It publishes nothing but the barriers that were fenced before it.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE u32 peer_address(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// The shuffle tells the compiler that the whole warp agrees, so roles branch without diverging.
DEVICE int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }
DEVICE void warpgroup_sync(int group) { asm volatile("bar.sync %0, 128;" :: "r"(group + 1) : "memory"); }

DEVICE void barrier_initialise(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY; }"
               :: "r"(barrier), "r"(parity) : "memory");
}

// One role's position in the ring. Each stage has a `full` barrier, which counts the bytes that land, and an
// `empty` one, which counts the consumers of all the PEERS blocks, SPACING ranks apart, that multicast to each other.
template <int STAGES, int PEERS, int SPACING = 1> struct Pipeline {
  // A packed stage is read by each warp, and not only by the tensor cores, so each warp releases it.
  static constexpr int BYTES = 16 * STAGES, RELEASERS = PACKED ? 4 : 1;
  u32 barriers, stage = 0, parity = 0;

  DEVICE u32 full() const { return barriers + 16 * stage; }
  DEVICE void advance() { if (++stage == STAGES) { stage = 0; parity ^= 1; } }
  DEVICE void skip(u32 stages) {
    parity ^= (stage + stages) / STAGES % 2;
    stage = (stage + stages) % STAGES;
  }

  // Called by one thread, before a barrier over all that will use the ring.
  DEVICE void initialise(int consumers) const {
    for (int i = 0; i < 2 * STAGES; ++i) barrier_initialise(barriers + 8 * i, i % 2 ? consumers * RELEASERS * PEERS : 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  DEVICE void await_room() const { barrier_wait(full() + 8, parity ^ 1); }
  DEVICE void await_data() const { barrier_wait(full(), parity); }
  DEVICE void acquire(u32 bytes) const {
    await_room();
    barrier_expect(full(), bytes);
  }

  // Called by a whole consumer warpgroup.
  DEVICE void release(u32 used_stage) const {
    const u32 empty = barriers + 16 * used_stage + 8, thread = threadIdx.x % (128 / RELEASERS);
    if (thread >= PEERS) return;
    if constexpr (PEERS == 1) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(empty) : "memory");
    else asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                      :: "r"(peer_address(empty, cluster_rank() % SPACING + thread * SPACING)) : "memory");
  }

  // The producer's last call. Peers arrive on this block's barriers, so it may not leave before they have.
  DEVICE void finish() {
    if constexpr (PEERS > 1)
      for (int i = 0; i < STAGES; ++i, advance()) await_room();
  }
};
