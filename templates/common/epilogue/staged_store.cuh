// The store of a finished tile by way of shared memory (sm_90).
//% include "common/ptx/tma.cuh"
//% include "common/schedule/pipeline.cuh"

// Writes C through shared memory, a chunk at a time: a warpgroup's 64 rows of the result by up to 64 of its
// COLUMNS. Each of BUFFERS buffers holds a chunk the way up that C has it, in swizzled panels. TMA empties a buffer
// while the warpgroup goes on; where C's rows are too unaligned for TMA, the warpgroup does so BY_HAND.
// Columns count 16-bit words, each of which holds two elements of an fp8 output.
template <int COLUMNS, bool SWAPPED, int PANEL_COLUMNS, int BUFFERS, bool BY_HAND> struct StagedStore {
  static constexpr int WIDTH = SWAPPED ? 128 : 2 * PANEL_COLUMNS;  // the bytes in a panel's row
  static constexpr int BUFFER_BYTES = 128 * (COLUMNS < 64 && !BY_HAND ? COLUMNS : 64), BYTES = BUFFERS * BUFFER_BYTES;
  u32 base, next = 0;

  template <int PENDING> static DEVICE void wait() {
    if (!BY_HAND && threadIdx.x % 128 == 0)
      asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
  }

  static DEVICE u32 swizzled(u32 row, u32 column) {
    const u32 plain = row * WIDTH + 2 * column;
    return plain ^ ((plain >> 7) % (WIDTH / 16) << 4);
  }

  // A warp's 16 rows by 16 columns, or by 8 unless `whole`.
  static DEVICE void stage(u32 buffer, int column, const u32* p, bool whole) {
    const u32 lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16;
    if constexpr (SWAPPED) {
      const u32 to = buffer + column * WIDTH + swizzled(lane / 16 * 8 + lane % 8, row + lane / 8 % 2 * 8);
      if (whole)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     :: "r"(to), "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]) : "memory");
      else
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                     :: "r"(to), "r"(p[0]), "r"(p[1]) : "memory");
    } else {
      const u32 panel = buffer + column / PANEL_COLUMNS * 64 * WIDTH;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :: "r"(panel + swizzled(row + lane % 16, column % PANEL_COLUMNS + lane / 16 * 8)),
                      "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]) : "memory");
    }
  }

  static DEVICE void drain(const TensorMap& c, u32 buffer, int columns, int batch, int m, int n) {
    if (threadIdx.x % 128 != 0) return;
#pragma unroll
    for (int column = 0; column < columns; column += PANEL_COLUMNS)
      tma_store(c, buffer + 128 * column, n + (SWAPPED ? 0 : column), m + (SWAPPED ? column : 0), batch);
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

  // A warp takes every fourth row, and those all start on a 4-byte boundary or all miss it. If they miss it,
  // each lane's pair moves up by one, and the last lane takes the row's two ends.
  static DEVICE void drain(const Output& c, u32 buffer, int columns, int, int m, int n) {
    const int warp = threadIdx.x % 128 / 32;
    const int height = min(SWAPPED ? columns : 64, c.rows - m) - warp,
              width = min(SWAPPED ? 64 : columns, c.columns - n);
    u16* to = (u16*)c.data + (m + warp) * c.ld + n;
    const int low = threadIdx.x % 32 * 2 + (u64)to / 2 % 2, high = (low + 1) % 64;
    const bool paired = low + 1 < width, alone = low + 1 == width, wraps = high == 0 && width > 0;
#pragma unroll 1
    for (int first = 0; first < height; first += 16) {
      u32 lows[4], highs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 rows = buffer + (first + i / 2 * 8) * WIDTH, row = warp + i % 2 * 4;
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(lows[i]) : "r"(rows + swizzled(row, low)));
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(highs[i]) : "r"(rows + swizzled(row, high)));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i, to += 4 * c.ld) {
        const bool inside = first + 4 * i < height;
        if (inside && paired) *(u32*)(to + low) = __byte_perm(lows[i], highs[i], 0x5410);
        if (inside && alone) to[low] = lows[i];
        if (inside && wraps) to[0] = highs[i];
      }
    }
  }

  // `pairs` are the chunk's `columns` columns, rounded, and the first belongs at (m, n).
  template <class C> DEVICE void store(const C& c, const u32* pairs, int columns, int group, int batch, int m, int n) {
    const u32 buffer = base + next++ % BUFFERS * BUFFER_BYTES;
    wait<BUFFERS - 1>();
    if (!BY_HAND || BUFFERS == 1) warpgroup_sync(group);  // otherwise the last chunk's barrier showed this buffer empty
#pragma unroll
    for (int column = 0; column < columns; column += 16)
      stage(buffer, column, pairs + column / 4, column + 8 < columns);
    if (!BY_HAND) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    warpgroup_sync(group);
    drain(c, buffer, columns, batch, m, n);
  }
};
