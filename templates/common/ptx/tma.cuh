// Tile loads and stores by the tensor memory accelerator (sm_90). Coordinates go contiguous dimension first,
// and whatever lies past a matrix's edge arrives as zeros, but several times slower than data.
//% include "common/base.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

DEVICE void tma_prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

// `peers` is the mask of cluster ranks that receive the box, each at the same address.
// A gated weight has two more dimensions than a matrix, and a stack of them one more.
//% for rank in range(2, 6 if gated else 4)
template <bool MULTICAST, bool EVICT_FIRST>
DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, u16 peers
                     /*% for i in range(rank) %*/, int x{{ i }}/*% endfor %*/) {
#define LOAD(options, extras) \
  asm volatile("cp.async.bulk.tensor.{{ rank }}d.shared::cluster.global.mbarrier::complete_tx::bytes" options \
               " [%0], [%1, {%5/*% for i in range(1, rank) %*/, %{{ 5 + i }}/*% endfor %*/}], [%2]" extras ";" \
               :: "r"(to), "l"(&map), "r"(barrier), "h"(peers), "l"(evict_first_policy()) \
                  /*% for i in range(rank) %*/, "r"(x{{ i }})/*% endfor %*/ : "memory")
  if constexpr (MULTICAST && EVICT_FIRST) LOAD(".multicast::cluster.L2::cache_hint", ", %3, %4");
  else if constexpr (MULTICAST) LOAD(".multicast::cluster", ", %3");
  else if constexpr (EVICT_FIRST) LOAD(".L2::cache_hint", ", %4");
  else LOAD("", "");
#undef LOAD
}
//% endfor

DEVICE void tma_store(const TensorMap& map, u32 from, int inner, int outer, int batch) {
  asm volatile("cp.async.bulk.tensor.{{ 2 + batched }}d.global.shared::cta.bulk_group"
               " [%0, {%2, %3{{ ", %4" * batched }}}], [%1];"
               :: "l"(&map), "r"(from), "r"(inner), "r"(outer), "r"(batch) : "memory");
}

// SIDE x DEPTH elements of an operand as TMA writes them and wgmma reads them: panels whose rows are
// WIDTH swizzled bytes of the contiguous dimension, which is K unless MN_MAJOR. Only 16-bit types can be that.
template <int SIDE, int DEPTH, bool MN_MAJOR, int WIDTH, bool IS_GATED = false, bool STACKED = BATCHED>
struct PanelTile {
  using Map = TensorMap;
  static constexpr int PANEL_ROWS = MN_MAJOR ? DEPTH : SIDE, PANEL_BYTES = PANEL_ROWS * WIDTH;
  static constexpr int BYTES = ELEMENT_BYTES * SIDE * DEPTH, PANELS = BYTES / PANEL_BYTES, TRANSPOSED = MN_MAJOR;

  // A tile that would cross the end of a side this long moves back over its neighbour, as far as TMA's alignment
  // allows.
  static DEVICE int inset(int start, int extent) {
    return TILES_MAY_OVERLAP ? max(0, min(start, (MN_MAJOR ? (extent + 7) / 8 * 8 : extent) - SIDE)) : start;
  }

  // What a load in SHARERS parts brings. The box has no more rows than the matrix; the tile's others hold
  // rubbish, which reaches only results that are dropped.
  template <int SHARERS> static DEVICE u32 loaded_bytes(int extent) {
    return MN_MAJOR ? BYTES : ELEMENT_BYTES * DEPTH * SHARERS * min(SIDE / SHARERS, extent);
  }

  // Fetches one `share` in SHARERS of every panel's rows, for all the `peers` if MULTICAST.
  template <int SHARERS, bool EVICT_FIRST, bool MULTICAST = (SHARERS > 1)>
  static DEVICE void load(u32 to, const TensorMap& map, u32 barrier, int batch, int mn, int k, int share = 0,
                          u16 peers = 0) {
    const int row = share * (PANEL_ROWS / SHARERS);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const u32 at = to + panel * PANEL_BYTES + row * WIDTH;
      const int inner = (MN_MAJOR ? mn : k) + panel * (WIDTH / ELEMENT_BYTES), outer = (MN_MAJOR ? k : mn) + row;
      if constexpr (IS_GATED && STACKED)
        tma_load<MULTICAST, EVICT_FIRST>(at, map, barrier, peers, inner, 0, 0, outer / 16, batch);
      else if constexpr (IS_GATED) tma_load<MULTICAST, EVICT_FIRST>(at, map, barrier, peers, inner, 0, 0, outer / 16);
      else if constexpr (STACKED) tma_load<MULTICAST, EVICT_FIRST>(at, map, barrier, peers, inner, outer, batch);
      else tma_load<MULTICAST, EVICT_FIRST>(at, map, barrier, peers, inner, outer);
    }
  }

  // The bytes from the tile's start to its `slab`th 64 rows, and to its `step`th 32 bytes of K.
  static DEVICE u32 slab_offset(int slab) { return slab * 64 * (MN_MAJOR ? 2 * DEPTH : WIDTH); }
  static DEVICE u32 step_offset(int step) {
    return MN_MAJOR ? step * 16 * WIDTH : step * 32 / WIDTH * PANEL_BYTES + step * 32 % WIDTH;
  }

  // wgmma's matrix descriptor. Its low word counts 16 bytes, so moving within a tile is one addition.
  static DEVICE u64 descriptor(u32 tile, u32 offset) {
    constexpr u32 LEADING_BYTES = MN_MAJOR ? PANEL_BYTES : 16, STRIDE_BYTES = 8 * WIDTH;
    constexpr u64 MODE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3;
    const u32 low = ((tile & 0x3FFFF) >> 4 | LEADING_BYTES >> 4 << 16) + (offset >> 4);
    return low | (u64)(STRIDE_BYTES >> 4) << 32 | MODE << 62;
  }
};
