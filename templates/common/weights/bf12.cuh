// Turns a bf12 weight's codes back into the very bf16 values that were packed, in registers.
//% include "common/base.cuh"

// One row of the weight, as one lane of a quad walks along it. docs/serving.md defines the record and the corrections.
// Each correction holds the K of the next. That one is loaded at once, since a wait for it would hold up the warpgroup.
struct Bf12Row {
  u32 scale, next_k, next;
  uint2 ahead;

  Bf12Row() = default;
  DEVICE Bf12Row(const uint2* table, u32 n) {
    const uint4 record = ((const uint4*)table)[n];
    scale = record.x, next_k = record.y, next = 2 * n + record.z;
    fetch(table);
  }

  DEVICE void fetch(const uint2* table) {
    if (next_k != ~0u) ahead = table[next++];
  }

  DEVICE u32 scaled(u32 codes) const {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(codes) : "r"(scale));
    return codes;
  }

  // Gives this lane's four pairs of 32 of K. Three lie in place, with exponents of four bits. Rotations bring the
  // fourth out of the bits that each leaves spare.
  DEVICE void expand(u32* pairs, u32 x, u32 y, u32 z) const {
    constexpr u32 KEPT = 0x87FF87FF;
    pairs[0] = scaled(x & KEPT), pairs[1] = scaled(y & KEPT), pairs[2] = scaled(z & KEPT);
    pairs[3] = scaled((__funnelshift_l(x, x, 4) & 0x80078007) | (__funnelshift_l(y, y, 8) & 0x00780078) |
                      (__funnelshift_l(z, z, 12) & 0x07800780));
  }

  // `pairs` has K from `k` on. Corrections before that are passed over, which is how a share of K finds its first.
  template <int PAIRS> DEVICE void correct(u32 (&pairs)[PAIRS], const uint2* table, u32 k) {
#pragma unroll 1
    while (next_k < k + 8 * PAIRS) {
      const u32 from_mine = next_k - k - threadIdx.x % 4 * 2, selector = next_k % 2 ? 0x5410 : 0x3254;
#pragma unroll
      for (int i = 0; i < PAIRS; ++i)
        if (from_mine / 2 == 4 * i) pairs[i] = __byte_perm(pairs[i], ahead.x, selector);
      next_k = ahead.y;
      fetch(table);
    }
  }
};

// A lane's top and bottom row in each of SLABS slabs. It is made as BlockScales is, and takes its place.
template <int SLABS> struct Bf12Rows {
  const uint2* table;
  u32 k;
  Bf12Row rows[SLABS][2];

  // The plan points `b_scale` at the rows' records. The warp's first row is `n`, and its sums start at `k`.
  DEVICE Bf12Rows(const Extras& extras, int, int N, int, int, int n, int k, int)
      : table((const uint2*)extras.b_scale), k(k) {
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const int row = n + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4;
      rows[i / 2][i % 2] = Bf12Row(table, weight_row(min(row, N - 1), N));
    }
  }

  // A row's first correction is two loads deep, so its record is sent for early. Whatever the kernel ahead may still
  // write reaches L2 too, so this may come before `await_previous_kernel`.
  static DEVICE void prefetch(const Extras& extras, int N, int n) {
    const uint4* record = (const uint4*)extras.b_scale + weight_row(min(n + (int)threadIdx.x % 16, N - 1), N);
    asm volatile("prefetch.global.L2 [%0];" :: "l"(record));
  }

  // Makes wgmma's operands for STEPS steps, from `offset` past `k`. `pieces` has this lane's word of each piece of
  // codes from there on, for the top row and then the bottom one.
  template <int STEPS> DEVICE void expand(u32 (&fragments)[STEPS][4], const u32 (*pieces)[2], int slab, int offset) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Bf12Row& row = rows[slab][half];
      u32 pairs[2 * STEPS];
#pragma unroll
      for (int i = 0; i < STEPS / 2; ++i)
        row.expand(pairs + 4 * i, pieces[3 * i][half], pieces[3 * i + 1][half], pieces[3 * i + 2][half]);
      row.correct(pairs, table, k + offset);
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) fragments[i / 2][i % 2 * 2 + half] = pairs[i];
    }
  }
};
