// Writes a warpgroup's 64 x COLUMNS accumulators through shared memory, so that TMA finishes the
// job while the next tile is multiplied. Up to 64 columns pass through each of BUFFERS buffers, in
// panels WIDTH swizzled bytes wide.
template <int COLUMNS, int WIDTH, int BUFFERS> struct StagedStore {
  static constexpr int BUFFER_COLUMNS = COLUMNS < 64 ? COLUMNS : 64, PANEL_COLUMNS = WIDTH / 2;
  static constexpr int BUFFER_BYTES = 128 * BUFFER_COLUMNS, BYTES = BUFFERS * BUFFER_BYTES;
  u32 base, next = 0;

  template <int PENDING> static DEVICE void wait() {
    if (threadIdx.x % 128 == 0) asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
  }

  static DEVICE void stage_16x16(u32 buffer, int column, const float* v) {
    const u32 lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
    const u32 plain = row * WIDTH + column % PANEL_COLUMNS * 2 + lane / 16 * 16;
    const u32 swizzled = plain ^ ((plain >> 7) % (WIDTH / 16) << 4);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(buffer + column / PANEL_COLUMNS * 64 * WIDTH + swizzled), "r"(round_pair(v[0], v[1])),
                    "r"(round_pair(v[2], v[3])), "r"(round_pair(v[4], v[5])), "r"(round_pair(v[6], v[7])) : "memory");
  }

  DEVICE void store(const TensorMap& map, const float* acc, int group, int m, int n) {
#pragma unroll
    for (int first = 0; first < COLUMNS; first += BUFFER_COLUMNS) {
      const u32 buffer = base + next++ % BUFFERS * BUFFER_BYTES;
      wait<BUFFERS - 1>();
      warpgroup_sync(group);
#pragma unroll
      for (int column = 0; column < BUFFER_COLUMNS; column += 16)
        if (first + column < COLUMNS) stage_16x16(buffer, column, acc + (first + column) / 2);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      warpgroup_sync(group);
      if (threadIdx.x % 128 != 0) continue;
#pragma unroll
      for (int column = 0; column < BUFFER_COLUMNS; column += PANEL_COLUMNS)
        if (first + column < COLUMNS)
          asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                       :: "l"(&map), "r"(buffer + 128 * column), "r"(n + first + column), "r"(m) : "memory");
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
  }
};
