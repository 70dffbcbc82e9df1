// Copies operands into workspace with aligned rows, for TMA to read. It is a launch of its own.
constexpr int REPACK_THREADS = {{ repack_threads }}, REPACK_CHUNKS = {{ repack_chunks }};  // of eight elements, for each thread

// Eight elements from any address, with zeros from the `valid`th on. Aligned words are read where they
// stay inside the row, which at an odd address takes a neighbour on each side.
DEVICE uint4 load_unaligned(const Element* from, bool starts_row, int valid) {
  const int odd = (u64)from / 2 % 2;
  u32 words[5] = {};
  if (valid >= 8 + odd && !(odd && starts_row)) {
#pragma unroll
    for (int i = 0; i < 5; ++i)
      if (i < 4 + odd) words[i] = ((const u32*)(from - odd))[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 16 * odd);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < valid) words[i / 2] |= (u32)from[i] << i % 2 * 16;
  }
  return {words[0], words[1], words[2], words[3]};
}

// The copy's rows are `pitch` chunks apart, and it is filled from end to end.
DEVICE void repack_block(u32 block, const Element* from, i64 ld, int columns, int rows, uint4* to, u32 pitch) {
  const u32 first = block * (REPACK_THREADS * REPACK_CHUNKS) + threadIdx.x, chunks = rows * pitch;
  uint4 values[REPACK_CHUNKS];
#pragma unroll
  for (int i = 0; i < REPACK_CHUNKS; ++i) {
    const u32 chunk = first + i * REPACK_THREADS, row = chunk / pitch, column = chunk % pitch * 8;
    values[i] = load_unaligned(from + row * ld + column, column == 0, chunk < chunks ? columns - column : 0);
  }
#pragma unroll
  for (int i = 0; i < REPACK_CHUNKS; ++i)
    if (first + i * REPACK_THREADS < chunks) to[first + i * REPACK_THREADS] = values[i];
}

// The first `a_blocks` blocks copy A, and the rest copy B.
extern "C" __global__ void __launch_bounds__(REPACK_THREADS)
repack(const Element* a, i64 lda, int a_columns, int a_rows, uint4* a_copy, int a_pitch,
       const Element* b, i64 ldb, int b_columns, int b_rows, uint4* b_copy, int b_pitch, int a_blocks) {
  await_previous_kernel();
  if (blockIdx.x < a_blocks) repack_block(blockIdx.x, a, lda, a_columns, a_rows, a_copy, a_pitch);
  else repack_block(blockIdx.x - a_blocks, b, ldb, b_columns, b_rows, b_copy, b_pitch);
}
