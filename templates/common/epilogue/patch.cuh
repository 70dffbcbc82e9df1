// A warp's accumulators as patches: 8 rows by 16 columns of the product, four values to a lane. The warp holds 16 rows
// of the tensor cores' result, which is the product itself or, if SWAPPED, its transpose. Every 8 columns make a patch.
// Under a gated activation a patch's left half is the gate and its right half up, so it gives 8 columns of C.
//% include "common/base.cuh"

// The words of C that a lane has once a patch is rounded.
constexpr int PATCH_BYTES = OUT_BYTES * (GATED ? 2 : 4), PATCH_WORDS = (PATCH_BYTES + 3) / 4;
// Whether those are the two halves, each a block of 8 x 8 as the tensor cores leave it.
constexpr bool PATCH_HALVES = OUT_BYTES == 2 && !GATED;
struct Rounded { u32 words[PATCH_WORDS]; };

template <bool SWAPPED> struct Patch {
  // Which pair of accumulators holds the patch's left (0) or right (1) half.
  static DEVICE int pair(int patch, int half) {
    return SWAPPED ? 2 * patch + half : patch / 2 * 4 + patch % 2 + 2 * half;
  }

  static DEVICE Quad of(const Accumulator* acc, int patch) {
    const int left = 2 * pair(patch, 0), right = 2 * pair(patch, 1);
    return {acc[left], acc[left + 1], acc[right], acc[right + 1]};
  }

  // In this and what follows, the warp's first accumulator belongs at (m, n) of the product.
  static DEVICE int row(int m, int patch) { return m + 8 * (SWAPPED ? patch : patch % 2); }
  static DEVICE int column(int n, int patch) { return (n + (SWAPPED ? 0 : patch / 2 * 16)) >> GATED; }

  static DEVICE u32 upright(u32 block) {
    if constexpr (SWAPPED) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
    return block;
  }

//% if checksum
  template <bool CHECKS = true>
//% endif
  static DEVICE Rounded finish(Epilogue& epilogue, const Output& c, int m, int n, int patch, Quad sums) {
//% if packed and shortfall
    constexpr float GAIN = 0x1p{{ shortfall }}f;  // the weight was dequantised this much too small
    sums = {sums.x * GAIN, sums.y * GAIN, sums.z * GAIN, sums.w * GAIN};
//% endif
    if constexpr (!FUSED) {
      return round(sums);
    } else {
      const int quad = threadIdx.x % 32 / 4, place = threadIdx.x % 4 * 2;
      const int m0 = row(m, patch) + (SWAPPED ? place : quad), n0 = column(n, patch) + (SWAPPED ? quad : place);
      const int m1 = m0 + SWAPPED, n1 = n0 + !SWAPPED;
//% if checksum
      if constexpr (CHECKS) add_to_checksums<SWAPPED>(epilogue.extras, c, m0, n0, sums);
//% endif
      if constexpr (GATED)
        return round(float4{epilogue(c, m0, n0, sums.x, sums.z), epilogue(c, m1, n1, sums.y, sums.w), 0, 0});
      else return round(float4{epilogue(c, m0, n0, sums.x), epilogue(c, m1, n1, sums.y),
                               epilogue(c, m0, n0 + 8, sums.z), epilogue(c, m1, n1 + 8, sums.w)});
    }
  }

  // A whole fp8 patch comes out as four neighbours to a lane, which is the form of one 16-bit block.
  template <class Values> static DEVICE Rounded round(Values v) {
    u32 words[4];
    if constexpr (OUT_BYTES == 4) {
      words[0] = bits_of(v.x), words[1] = bits_of(v.y), words[2] = bits_of(v.z), words[3] = bits_of(v.w);
    } else if constexpr (OUT_BYTES == 2) {
      words[0] = round_pair(v.x, v.y), words[1] = round_pair(v.z, v.w);
    } else {
      words[0] = SWAPPED ? __byte_perm(upright(round_pair(v.x, v.z) | round_pair(v.y, v.w) << 16), 0, 0x3120)
                         : round_pair(v.x, v.y) | round_pair(v.z, v.w) << 16;
      if constexpr (!GATED) {
        const int lane = threadIdx.x % 32, from = lane / 4 * 4 + lane % 2 * 2;
        words[0] = __byte_perm(__shfl_sync(~0u, words[0], from), __shfl_sync(~0u, words[0], from + 1),
                               lane & 2 ? 0x7632 : 0x5410);
      }
    }
    Rounded rounded;
#pragma unroll
    for (int i = 0; i < PATCH_WORDS; ++i) rounded.words[i] = words[i];
    return rounded;
  }

  static DEVICE void store(const Output& c, int m, int n, int patch, const Rounded& rounded) {
    const int quad = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
    const u32* words = rounded.words;
    m = row(m, patch), n = column(n, patch);
    if constexpr (PATCH_HALVES) {
      u32 pairs[2] = {upright(words[0]), upright(words[1])};
      c.store_blocks(m, n, pairs);
    } else if constexpr (OUT_BYTES < 4) {
      constexpr int COUNT = GATED ? 2 : 4;
      const u32 word = OUT_BYTES == 2 ? upright(words[0]) : words[0];
      c.store<COUNT>(m + quad, n + COUNT * place, &word);
    } else if constexpr (SWAPPED) {
#pragma unroll
      for (int i = 0; i < PATCH_WORDS; ++i) c.store<1>(m + 2 * place + i % 2, n + quad + i / 2 * 8, words + i);
    } else {
#pragma unroll
      for (int i = 0; i < PATCH_WORDS; i += 2) c.store<2>(m + quad, n + 2 * place + 4 * i, words + i);
    }
  }

  static DEVICE void store(Epilogue& epilogue, const Output& c, int m, int n, int patch, Quad sums) {
    store(c, m, n, patch, finish(epilogue, c, m, n, patch, sums));
  }
};
