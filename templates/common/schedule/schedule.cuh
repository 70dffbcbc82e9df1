// How a persistent grid shares out a product. Clusters take the first `whole` tiles in turn. The slices of K
// in the other tiles, laid end to end, are cut into equal runs for the first `sharers` clusters.
//% include "common/base.cuh"

struct Schedule {
  int M, N, K;
  u32 batch, rows, columns, slices, whole, sharers;

  DEVICE u32 shared_slices() const { return (batch * rows * columns - whole) * slices; }
  DEVICE u32 run_start(u32 cluster) const { return (u64)shared_slices() * cluster / sharers; }
  DEVICE u32 cluster_of(u32 slice) const { return ((slice + 1ull) * sharers - 1) / shared_slices(); }
};

// Every tile walks K forwards: walking it backwards on alternate tiles, to reuse L2, gains nothing.
// One cluster's pieces of work, in turn: slices `first` to `first + count` of tile `tile`.
template <bool SHARES> struct Pieces {
  Schedule schedule;
  u32 next_tile, clusters, at = 0, end = 0;
  u32 tile, first, count;

  DEVICE Pieces(const Schedule& schedule, u32 cluster, u32 clusters)
      : schedule(schedule), next_tile(cluster), clusters(clusters) {
    if (SHARES && cluster < schedule.sharers) at = schedule.run_start(cluster), end = schedule.run_start(cluster + 1);
  }

  DEVICE bool any_left() const { return next_tile < schedule.whole || (SHARES && at < end); }
  DEVICE bool is_partial() const { return SHARES && count < schedule.slices; }

  DEVICE bool next() {
    if (!any_left()) return false;
    if (!SHARES || next_tile < schedule.whole) {
      tile = next_tile, first = 0, count = schedule.slices;
      next_tile += clusters;
    } else {
      tile = schedule.whole + at / schedule.slices, first = at % schedule.slices;
      count = min(schedule.slices - first, end - at);
      at += count;
    }
//% if cluster_shares > 1
    const u32 share = blockIdx.x % {{ cluster_shares }};
    first = schedule.slices * share / {{ cluster_shares }};
    count = schedule.slices * (share + 1) / {{ cluster_shares }} - first;
//% endif
    return true;
  }
};
