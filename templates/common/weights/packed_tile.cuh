// The tile of a packed weight in shared memory (sm_90).
//% include "common/ptx/tma.cuh"

// SIDE rows by DEPTH of a packed weight in a stage (sm_90): its codes as swizzled panels, then the lines of its side
// table. It stands in for a PanelTile on wgmma's 64-row side.
struct PackedMap { const TensorMap &codes, &side; };

DEVICE void tma_prefetch(const PackedMap& map) { tma_prefetch(map.codes), tma_prefetch(map.side); }

template <int SIDE, int DEPTH, int WIDTH> struct PackedTile {
  static constexpr int SHRINK = 8 * ELEMENT_BYTES / {{ code_bits }}, LINE_K = {{ span }}, LINES = {{ 1 + zero_points }};
  using Codes = PanelTile<SIDE, DEPTH / SHRINK, false, WIDTH, GATED{{ ", GROUPED" if experts }}>;
  using Map = PackedMap;
  static constexpr int SPANS = (DEPTH + LINE_K - 1) / LINE_K, LINE_BYTES = 2 * SIDE,
                       SIDE_BYTES = SPANS * LINES * LINE_BYTES;
  static constexpr int BYTES = (Codes::BYTES + SIDE_BYTES + 1023) / 1024 * 1024;

  // A tile starts on whole 16 bytes of the side table.
  static DEVICE int inset(int start, int extent) { return Codes::inset(start, (extent + 7) / 8 * 8); }

  template <int SHARERS> static DEVICE u32 loaded_bytes(int extent) {
    return Codes::template loaded_bytes<SHARERS>(extent) + SIDE_BYTES;
  }

  // Sharers split the codes, and each fetches the side table for itself.
  template <int SHARERS, bool EVICT_FIRST>
  static DEVICE void load(u32 to, const Map& map, u32 barrier, int{{ " expert" if experts }}, int n, int k,
                          int share = 0, u16 peers = 0) {
    Codes::template load<SHARERS, EVICT_FIRST>(to, map.codes, barrier, {{ "expert" if experts else 0 }}, n,
                                               (u32)k / SHRINK, share, peers);
    const int line = (u32)k / LINE_K * LINES;
//% set last = "line, expert" if experts else "line"
    if constexpr (GATED) tma_load<false, false>(to + Codes::BYTES, map.side, barrier, 0, n / 2, 0, {{ last }});
    else tma_load<false, false>(to + Codes::BYTES, map.side, barrier, 0, n, {{ last }});
  }

  static DEVICE u32 warp_row(int slab) { return 64 * slab + threadIdx.x % 128 / 32 * 16; }

  // The `run`th 32 bytes of this warp's 16 rows. The words are of the top and bottom rows, in one piece and then the
  // next.
  static DEVICE void read_codes(u32 (&words)[4], u32 tile, int slab, int run) {
    const u32 lane = threadIdx.x % 32, plain = (warp_row(slab) + lane % 16) * WIDTH + lane / 16 * 16;
    const u32 swizzled = plain ^ (plain >> 7) % (WIDTH / 16) << 4;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(tile + 32 * run / WIDTH * Codes::PANEL_BYTES + (swizzled ^ 32 * run % WIDTH)) : "memory");
  }

  // Where a line has this warp's top (0) or bottom (1) eight rows. Rows beyond the tile borrow its last.
  static DEVICE u32 side_address(u32 tile, int slab, u32 line, u32 half) {
    const u32 eighth = min(warp_row(slab) / 8 + half, SIDE / 8 - 1);
    return tile + Codes::BYTES + line * LINE_BYTES + (GATED ? eighth % 2 * SIDE + eighth / 2 * 16 : eighth * 16);
  }

  // The scales of a lane's top and bottom rows, then their zero points. Transposing eight copies of a line's
  // 16 bytes leaves each value in both halves of a word.
  static DEVICE void read_scales(u32 (&words)[4], u32 tile, int slab, int span) {
    const u32 lane = threadIdx.x % 32, at = side_address(tile, slab, span * LINES + lane / 16 % LINES, lane / 8 % 2);
    if constexpr (LINES == 2)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(at) : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(words[0]), "=r"(words[1]) : "r"(at) : "memory");
  }

  // Of a 2:4 weight. Lane p of a quad gets line `first + p % COUNT` of its top row in the low half, and of its bottom
  // row above.
  template <int COUNT> static DEVICE u32 read_positions(u32 tile, int slab, int first) {
    u32 word;
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
                 : "=r"(word)
                 : "r"(side_address(tile, slab, first + threadIdx.x / 2 % COUNT, threadIdx.x % 2)) : "memory");
    return word;
  }
};
