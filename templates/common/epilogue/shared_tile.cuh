// Finishes a tile whose K the blocks of one cluster have shared, with no second launch (sm_90).
//% include "common/epilogue/cluster_sum.cuh"
//% include "common/epilogue/patch.cuh"
//% include "common/schedule/tile_location.cuh"

// Each of SHARES blocks has TEAM warpgroups, with SLABS slabs of COLUMNS each. A block makes only one tile, so the
// others' sums can land in its ring.
template <bool SWAP, int SHARES, int TEAM, int SLABS, int COLUMNS> struct SharedTile {
  static constexpr int PATCHES = COLUMNS / 8;
  using Sum = ClusterSum<SHARES, 4 * TEAM, SLABS * PATCHES, 1, 0>;
  Sum sum;

  DEVICE SharedTile(u32 ring, u32 barrier) : sum{ring, barrier, blockIdx.x % SHARES, 0} {}

  // The slabs' sums lie end to end, so their patches are counted straight through.
  DEVICE void finish(Epilogue& epilogue, const Output& c, const Accumulator* acc, TileCorner<SWAP> corner) const {
    // No ring may be overwritten until its block has read it.
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
    cluster_wait();
    sum.template send<Patch<SWAP>>(acc);
    sum.await_partial_sums();
    const Output own = corner.part_of(c, epilogue.extras);
#pragma unroll
    for (int first = 0; first < SHARES; ++first) {
      if (Sum::owner(first) != sum.share) continue;
#pragma unroll
      for (int patch = first; patch < SLABS * PATCHES; patch += SHARES) {
        const TileCorner<SWAP> at = corner.moved(patch / PATCHES * 64, 0).of_warp();
        Patch<SWAP>::store(epilogue, own, at.m, at.n, patch % PATCHES, sum.total(patch, Patch<SWAP>::of(acc, patch)));
      }
    }
  }
};
