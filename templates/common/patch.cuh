// A warp's accumulators as patches: 8 rows by 16 columns of C, four values to a lane. The warp holds 16 rows
// of the tensor cores' result, which is C itself or, if SWAPPED, C transposed. Every 8 columns make a patch.
template <bool SWAPPED> struct Patch {
  // Which pair of accumulators holds the patch's left (0) or right (1) half.
  static DEVICE int pair(int patch, int half) { return SWAPPED ? 2 * patch + half : patch / 2 * 4 + patch % 2 + 2 * half; }

  static DEVICE float4 of(const float* acc, int patch) {
    const int left = 2 * pair(patch, 0), right = 2 * pair(patch, 1);
    return {acc[left], acc[left + 1], acc[right], acc[right + 1]};
  }

  static DEVICE u32 upright(u32 block) {
    if constexpr (SWAPPED) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
    return block;
  }

  // The warp's first accumulator belongs at (m, n).
  static DEVICE void store(const Output& c, int m, int n, int patch, u32 left, u32 right) {
    u32 pairs[2] = {upright(left), upright(right)};
    c.store_blocks(m + 8 * (SWAPPED ? patch : patch % 2), n + (SWAPPED ? 0 : patch / 2 * 16), pairs);
  }

  static DEVICE void store(const Output& c, int m, int n, int patch, float4 values) {
    store(c, m, n, patch, round_pair(values.x, values.y), round_pair(values.z, values.w));
  }
};

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
