// Copies tiles of a row-major matrix of 16-bit words into shared memory with cp.async, reading zeros past its edges.
//% include "common/ptx/mma.cuh"

enum class Swizzle { NONE, PAD, XOR };

DEVICE void copies_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void copies_wait() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// Fills one 16-byte chunk: `valid` elements, then zeros. VECTOR is the alignment of `from` in elements.
template <int VECTOR> DEVICE void copy_chunk(u32 to, const Word* from, int valid) {
  if constexpr (VECTOR == 8) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(2 * valid));
  } else if constexpr (VECTOR > 1) {
#pragma unroll
    for (int i = 0; i < 8; i += VECTOR)
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                   :: "r"(to + 2 * i), "l"(from + i), "n"(2 * VECTOR), "r"(2 * max(0, min(VECTOR, valid - i))));
  } else {  // cp.async moves four bytes at the least, so these go through registers
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < valid) words[i / 2] |= (u32)from[i] << (i % 2 * 16);
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
}

// ROWS x COLUMNS elements in shared memory, addressed in chunks of eight. COLUMNS is a power of two.
template <int ROWS, int COLUMNS, Swizzle SWIZZLE> struct ChunkedTile {
  static constexpr int CHUNKS = COLUMNS / 8, PITCH = 2 * COLUMNS + (SWIZZLE == Swizzle::PAD ? 16 : 0);
  static constexpr int BYTES = ROWS * PITCH;

  // XOR spreads any eight consecutive rows of one chunk over all 32 banks, as padding does at a cost in bytes.
  static DEVICE u32 offset(u32 row, u32 chunk) {
    constexpr u32 SPAN = CHUNKS < 8 ? CHUNKS : 8;
    return row * PITCH + 16 * (SWIZZLE == Swizzle::XOR ? chunk ^ (row / (8 / SPAN) % SPAN) : chunk);
  }

  // Moves an offset by a multiple of eight rows, and by chunks that share no bit with the chunk it names.
  static DEVICE u32 moved(u32 from, u32 rows, u32 chunks) {
    return rows * PITCH + (SWIZZLE == Swizzle::XOR ? from ^ (16 * chunks) : from + 16 * chunks);
  }

  // `corner` is the tile's first element; the matrix has `rows` x `columns` left from there.
  // If the tile is of a gated weight, that has `gated_rows`.
  template <int THREADS, int VECTOR>
  static DEVICE void copy(u32 to, const Word* corner, i64 ld, int gated_rows, int rows, int columns) {
    if (rows >= ROWS && columns >= COLUMNS)
      copy_rows<THREADS, VECTOR, false>(to, corner, ld, gated_rows, rows, columns);
    else copy_rows<THREADS, VECTOR, true>(to, corner, ld, gated_rows, rows, columns);
  }

  // Makes the `part`th of every `parts` passes down the tile.
  template <int THREADS, int VECTOR, bool AT_EDGE>
  static DEVICE void copy_rows(u32 to, const Word* corner, i64 ld, int gated_rows, int rows, int columns, int part = 0,
                               int parts = 1) {
    static_assert(THREADS % CHUNKS == 0, "each thread keeps to one column of chunks");
    constexpr int STRIDE = THREADS / CHUNKS, PASSES = (ROWS + STRIDE - 1) / STRIDE;
    const int first = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS, width = max(0, min(8, columns - 8 * chunk));
    const Word* from = corner + first * ld + 8 * chunk;
#pragma unroll
    for (int row = 0; row < ROWS; row += STRIDE, from += STRIDE * ld) {
      if (row / STRIDE * parts / PASSES != part || (ROWS % STRIDE && first + row >= ROWS)) continue;
      const u32 at = STRIDE % 8 ? offset(first + row, chunk) : moved(offset(first, chunk), row, 0);
      if (gated_rows) from = corner + weight_row(first + row, gated_rows) * ld + 8 * chunk;
      copy_chunk<VECTOR>(to + at, from, !AT_EDGE ? 8 : first + row < rows ? width : 0);
    }
  }
};
