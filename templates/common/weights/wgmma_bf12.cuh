// The warpgroup product of 64 rows of a bf12 weight, expanded in registers, by {{ wgmma_n }} columns (sm_90a).
//% include "common/ptx/tma.cuh"
//% include "common/ptx/wgmma_registers.cuh"
//% include "common/weights/bf12.cuh"

// SIDE rows by DEPTH of the codes in a stage, as swizzled panels. The rows' records do not pass through a stage.
template <int SIDE, int DEPTH, int WIDTH>
struct Bf12Tile : PanelTile<SIDE, DEPTH / 4 * 3, false, WIDTH, GATED, GROUPED> {
  using Codes = PanelTile<SIDE, DEPTH / 4 * 3, false, WIDTH, GATED, GROUPED>;
  static constexpr int BYTES = (Codes::BYTES + 1023) / 1024 * 1024;

  template <int SHARERS, bool EVICT_FIRST>
  static DEVICE void load(u32 to, const TensorMap& map, u32 barrier, int expert, int n, int k, int share = 0,
                          u16 peers = 0) {
    Codes::template load<SHARERS, EVICT_FIRST>(to, map, barrier, expert, n, (u32)k / 4 * 3, share, peers);
  }

  // The `run`th 32 bytes of this warp's 16 rows, which are two pieces.
  static DEVICE void read(u32 (*pieces)[2], u32 tile, int slab, int run) {
    const u32 lane = threadIdx.x % 32, row = 64 * slab + threadIdx.x % 128 / 32 * 16 + lane % 16;
    const u32 plain = row * WIDTH + lane / 16 * 16, swizzled = plain ^ (plain >> 7) % (WIDTH / 16) << 4;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pieces[0][0]), "=r"(pieces[0][1]), "=r"(pieces[1][0]), "=r"(pieces[1][1])
                 : "r"(tile + 32 * run / WIDTH * Codes::PANEL_BYTES + (swizzled ^ 32 * run % WIDTH)) : "memory");
  }
};

//% set count = wgmma_n // 2
// As for a quantised weight: one batch is expanded while the one before is in flight.
template <class Left, class Right, int DEPTH, int SLABS, class OnRetired>
DEVICE void add_chained(Accumulator (&acc)[SLABS][{{ count }}], u32 left, int first_slab, u32 right, int accumulate,
                        Bf12Rows<SLABS>& rows, OnRetired on_retired) {
  constexpr int BATCH_K = {{ batch_k }}, STEPS = BATCH_K / STEP, RUNS = DEPTH / 64 * 3;
  u32 pieces[SLABS][2 * RUNS][2];
  // Reads the runs that the K from `first` to `end` is the first to need.
  const auto read = [&](int first, int end) {
#pragma unroll
    for (int i = 0; i < RUNS * SLABS; ++i)
      if (const int run = i / SLABS; 3 * first <= 64 * run && 64 * run < 3 * end)
        Left::read(pieces[i % SLABS] + 2 * run, left, first_slab + i % SLABS, run);
  };
  read(0, BATCH_K);
#pragma unroll
  for (int k = 0; k < DEPTH; k += BATCH_K) {
    u32 fragments[SLABS][STEPS][4];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) rows.expand(fragments[slab], pieces[slab] + k / 32 * 3, slab, k);
    __syncwarp();  // the lanes part ways over corrections
    read(k + BATCH_K, k + 2 * BATCH_K);
    pin(fragments);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab)
        wgmma<Right>(acc[slab], fragments[slab][step], right, k / STEP + step, accumulate | k | step);
    wgmma_commit();
    wgmma_wait<1>();
    if (k == 0) on_retired();
  }
  rows.k += DEPTH;
}
