// Copies operands into workspace with aligned rows, in a launch of its own. Only 16-bit types can be multiplied with
// M or N contiguous, so the others are transposed if need be.
//% include "common/base.cuh"

constexpr int REPACK_THREADS = {{ repack_threads }},
              REPACK_CHUNKS = {{ repack_chunks }};  // of 16 bytes, for each thread
constexpr int CHUNK_ELEMENTS = 16 / ELEMENT_BYTES;

// A chunk of elements `step` apart, with zeros from the `valid`th on.
DEVICE void gather(u32* words, const Element* from, i64 step, int valid) {
#pragma unroll
  for (int i = 0; i < CHUNK_ELEMENTS; ++i)
    if (i < valid) words[i * ELEMENT_BYTES / 4] |= (u32)from[i * step] << i * ELEMENT_BYTES % 4 * 8;
}

// A chunk from any address. Aligned words are read where they stay inside the row, which at an odd address
// takes a neighbour on each side.
DEVICE uint4 load_unaligned(const Element* from, bool starts_row, int valid) {
  const int odd = (u64)from / 2 % 2;
  u32 words[5] = {};
  if (ELEMENT_BYTES == 2 && valid >= 8 + odd && !(odd && starts_row)) {
#pragma unroll
    for (int i = 0; i < 5; ++i)
      if (i < 4 + odd) words[i] = ((const u32*)(from - odd))[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 16 * odd);
  } else {
    gather(words, from, 1, valid);
  }
  return {words[0], words[1], words[2], words[3]};
}

// The copy has `rows` of `columns`, `pitch` chunks apart, and is filled from end to end.
DEVICE void copy_block(u32 block, const Element* from, i64 ld, int columns, int rows, uint4* to, u32 pitch) {
  const u32 first = block * (REPACK_THREADS * REPACK_CHUNKS) + threadIdx.x, chunks = rows * pitch;
  uint4 values[REPACK_CHUNKS];
#pragma unroll
  for (int i = 0; i < REPACK_CHUNKS; ++i) {
    const u32 chunk = first + i * REPACK_THREADS, row = chunk / pitch, column = chunk % pitch * CHUNK_ELEMENTS;
    values[i] = load_unaligned(from + row * ld + column, column == 0, chunk < chunks ? columns - column : 0);
  }
#pragma unroll
  for (int i = 0; i < REPACK_CHUNKS; ++i)
    if (first + i * REPACK_THREADS < chunks) to[first + i * REPACK_THREADS] = values[i];
}

// Lanes read neighbours in a row of the original, and each writes a whole sector of the copy.
DEVICE void transpose_block(u32 block, const Element* from, i64 ld, int columns, int rows, uint4* to, u32 pitch) {
  const u32 index = block * REPACK_THREADS + threadIdx.x, row = index % rows, first = index / rows * REPACK_CHUNKS;
  if (first >= pitch) return;
  u32 words[REPACK_CHUNKS][4] = {};
#pragma unroll
  for (int i = 0; i < REPACK_CHUNKS; ++i) {
    const int column = (first + i) * CHUNK_ELEMENTS;
    gather(words[i], from + column * ld + row, ld, columns - column);
  }
#pragma unroll
  for (int i = 0; i < REPACK_CHUNKS; ++i)
    to[row * pitch + first + i] = {words[i][0], words[i][1], words[i][2], words[i][3]};
}

template <bool TRANSPOSE>
DEVICE void repack_block(u32 block, const Element* from, i64 ld, i64 stride, int columns, int rows, uint4* to,
                         u32 pitch) {
  from += grid_batch() * stride, to += (i64)grid_batch() * rows * pitch;
  if constexpr (TRANSPOSE) transpose_block(block, from, ld, columns, rows, to, pitch);
  else copy_block(block, from, ld, columns, rows, to, pitch);
}

// The first `a_blocks` blocks copy A, and the rest copy B.
extern "C" __global__ void __launch_bounds__(REPACK_THREADS)
repack(const Element* a, i64 lda, int a_columns, int a_rows, uint4* a_copy, int a_pitch, const Element* b, i64 ldb,
       int b_columns, int b_rows, uint4* b_copy, int b_pitch, int a_blocks EXTRA_PARAMETERS) {
  await_previous_kernel();
  if (blockIdx.x < a_blocks)
    repack_block<{{ transposes_a }}>(blockIdx.x, a, lda, EXTRAS.stride_a, a_columns, a_rows, a_copy, a_pitch);
  else
    repack_block<{{ transposes_b }}>(blockIdx.x - a_blocks, b, ldb, EXTRAS.stride_b, b_columns, b_rows, b_copy,
                                     b_pitch);
}
