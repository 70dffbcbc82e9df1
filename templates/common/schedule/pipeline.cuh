// The ring of shared-memory stages between a TMA producer and its consumers (sm_90).
//% include "common/ptx/barriers.cuh"

// One role's position in the ring. Each stage has a `full` barrier, which counts the bytes that land, and an
// `empty` one, which counts the consumers of all the PEERS blocks, SPACING ranks apart, that multicast to each other.
template <int STAGES, int PEERS, int SPACING = 1> struct Pipeline {
  // A stage with codes or scales is read by each warp, and not only by the tensor cores, so each warp releases it.
  static constexpr int BYTES = 16 * STAGES, RELEASERS = {{ "4" if reads_scales else "PACKED ? 4 : 1" }};
  u32 barriers, stage = 0, parity = 0;

  DEVICE u32 full() const { return barriers + 16 * stage; }
  DEVICE void advance() { if (++stage == STAGES) { stage = 0; parity ^= 1; } }
  DEVICE void skip(u32 stages) {
    parity ^= (stage + stages) / STAGES % 2;
    stage = (stage + stages) % STAGES;
  }

  // Called by one thread, before a barrier over all that will use the ring.
  DEVICE void initialise(int consumers) const {
//% if reads_scales
    for (int i = 0; i < 2 * STAGES; ++i)
      barrier_initialise(barriers + 8 * i, i % 2 ? consumers * (128 + RELEASERS * (PEERS - 1)) : 1);
//% else
    for (int i = 0; i < 2 * STAGES; ++i)
      barrier_initialise(barriers + 8 * i, i % 2 ? consumers * RELEASERS * PEERS : 1);
//% endif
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
//% if reads_scales
    // Each lane has loaded scales of its own, which only this block's producer overwrites.
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(empty) : "memory");
    if (PEERS == 1 || thread == cluster_rank() / SPACING) return;
//% endif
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
