// Where each tile of a persistent grid lies in the product, and where its partial sums lie in workspace (sm_90).
//% include "common/schedule/experts.cuh"
//% include "common/schedule/pipeline.cuh"
//% include "common/schedule/raster.cuh"
//% include "common/schedule/schedule.cuh"

// How clusters share the K of the tiles that would not fill a last wave.
enum class SplitK { NONE, EVEN, STREAM };

// Where in the product something starts. With experts, `batch` is one of them, and its rows stop short of `end`.
// If SWAPPED, the tensor cores' rows are the product's columns.
template <bool SWAPPED> struct TileCorner {
  int m, n, batch, end;

  DEVICE TileCorner moved(int rows, int columns) const {
    return {m + (SWAPPED ? columns : rows), n + (SWAPPED ? rows : columns), batch, end};
  }
  DEVICE TileCorner of_warp() const { return moved(threadIdx.x % 128 / 32 * 16, 0); }
  DEVICE Output part_of(const Output& c, const Extras& extras) const {
    return GROUPED ? Output{c.data, c.ld, end, c.columns} : c.of_batch(extras, batch);
  }
};

// Clusters of CLUSTER_M x CLUSTER_N blocks, each with a tile of BM x BN. A and B are the operands' tiles in a stage.
template <class A, class B, int BM, int BN, int BK, int CLUSTER_M, int CLUSTER_N, int RASTER, bool SWAP, SplitK SPLIT_K>
struct TileLocation {
  using Corner = TileCorner<SWAP>;
  static constexpr bool SWAPPED = SWAP;
  static constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
  // The patches that one warp has of a slab of 64 rows, and of a whole tile.
  static constexpr int SLAB_PATCHES = (SWAP ? BM : BN) / 8, TILE_PATCHES = (SWAP ? BN : BM) / 64 * SLAB_PATCHES;

  static DEVICE int block_rank() { return CLUSTER > 1 ? cluster_rank() : 0; }

  static DEVICE Schedule schedule(Experts experts, const Extras& extras, int M, int N, int K, u32 whole, u32 sharers) {
    const u32 rows = GROUPED ? experts.tile_rows() : ceil_div(M, BM * CLUSTER_M), columns = ceil_div(N, BN * CLUSTER_N);
    const u32 batch = BATCHED ? extras.batch : 1, slices = ceil_div(K, BK);
    return {M, N, K, batch, rows, columns, slices, GROUPED ? rows * columns : whole, sharers};
  }

  // A tile past the edge is still visited: its peers need its loads. Tiles may overlap only where each sums
  // all of K in the same order, and so stores the same bits.
  static DEVICE Corner corner(Experts experts, const Schedule& schedule, u32 index, int rank) {
    const int each = schedule.rows * schedule.columns;
    const int batch = GROUPED ? experts.owner(index / schedule.columns) : BATCHED ? index / each : 0;
    const Experts::Start first = GROUPED ? experts.starts[batch] : Experts::Start{0, batch * schedule.rows};
    const Experts::Start next = GROUPED ? experts.starts[batch + 1] : Experts::Start{0, first.tile_row + schedule.rows};
    const TileIndex tile = raster_tile<RASTER>(index - first.tile_row * schedule.columns,
                                               next.tile_row - first.tile_row, schedule.columns);
    const int m = (tile.row * CLUSTER_M + rank % CLUSTER_M) * BM, n = (tile.column * CLUSTER_N + rank / CLUSTER_M) * BN;
    if (GROUPED) return {(int)first.row + m, B::inset(n, schedule.N), batch, (int)next.row};
    if (SPLIT_K != SplitK::NONE) return {m, n, batch};
    return {A::inset(m, schedule.M), B::inset(n, schedule.N), batch};
  }

  // Where this thread's part of a cluster's sum over a shared tile lies in workspace. `patch` counts across slabs.
  // Clusters meet the shared tiles in order, so no two pieces have the same `cluster + shared_tile`.
  static DEVICE u64 partial_index(u32 cluster, u32 shared_tile, u32 rank, u32 patch) {
    const u32 slot = cluster + (SPLIT_K == SplitK::STREAM ? shared_tile : 0);
    return ((u64)(slot * CLUSTER + rank) * TILE_PATCHES + patch) * 128 + threadIdx.x % 128;
  }
};
