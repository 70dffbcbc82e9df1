// Finishes the tiles whose K several clusters shared, in a launch of its own after the main kernel.
//% include "common/epilogue/patch.cuh"
//% include "common/schedule/tile_location.cuh"

// A block of 128 threads adds up one patch for each warp, in the order of K, with BATCH loads in flight.
// `Tiles` is the main kernel's TileLocation.
template <class Tiles, int BATCH>
DEVICE void sum_split_k(const Schedule& schedule, const Extras& extras, const Quad* partials, const Output& c) {
  constexpr int CLUSTER = Tiles::CLUSTER, TILE_PATCHES = Tiles::TILE_PATCHES, SLAB_PATCHES = Tiles::SLAB_PATCHES;
  const u32 patch = blockIdx.x % TILE_PATCHES, rank = blockIdx.x / TILE_PATCHES % CLUSTER;
  const u32 tile = blockIdx.x / TILE_PATCHES / CLUSTER;
  const u32 first = schedule.sharers ? schedule.cluster_of(tile * schedule.slices) : 0;
  const u32 last = schedule.sharers ? schedule.cluster_of((tile + 1) * schedule.slices - 1) : 0;
  await_previous_kernel();
  if (first == last) return;  // nothing was shared, or one cluster had all of this tile and stored it

  Quad sum = {};
#pragma unroll 1
  for (u32 cluster = first; cluster <= last; cluster += BATCH) {
    const Quad* from = partials + Tiles::partial_index(cluster, tile, rank, patch);
    Quad parts[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) parts[i] = cluster + i <= last ? from[i * CLUSTER * TILE_PATCHES * 128] : Quad{};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) sum = sum + parts[i];
  }
  const auto at = Tiles::corner({}, schedule, schedule.whole + tile, rank)
                      .moved(patch / SLAB_PATCHES * 64 + threadIdx.x / 32 * 16, 0);
  Epilogue epilogue(extras, schedule.M, schedule.N);
  Patch<Tiles::SWAPPED>::store(epilogue, c.of_batch(extras, at.batch), at.m, at.n, patch % SLAB_PATCHES, sum);
  epilogue.record_maximum();
}
