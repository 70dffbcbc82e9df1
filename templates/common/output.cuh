// Rounds fp32 accumulators to the output type and writes them from registers.
using Element = u16;

DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.{{ out_type }}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

struct Output {
  // This many elements divide C's address, `ld` and `columns`.
  static constexpr int VECTOR = {{ c_vector }};
  Element* data;
  i64 ld;
  int rows, columns;

  // COUNT neighbours in a row, from a column that COUNT divides.
  template <int COUNT> DEVICE void store(int row, int column, const u32* pairs) const {
    constexpr int PIECE = COUNT < VECTOR ? COUNT : VECTOR;
    Element* to = data + row * ld + column;
#pragma unroll
    for (int i = 0; i < COUNT; i += PIECE) {
      if (row >= rows || column + i >= columns) continue;
      const u32* p = pairs + i / 2;
      if constexpr (PIECE == 8) *(uint4*)(to + i) = {p[0], p[1], p[2], p[3]};
      else if constexpr (PIECE == 4) *(uint2*)(to + i) = {p[0], p[1]};
      else if constexpr (PIECE == 2) *(u32*)(to + i) = p[0];
      else to[i] = (Element)(p[0] >> i % 2 * 16);
    }
  }

  // BLOCKS blocks of 8 x 8, side by side, of which each lane holds a pair as the tensor cores leave it.
  // The four lanes of a row first trade pairs, so that each makes one wide store of whole sectors.
  template <int BLOCKS> DEVICE void store_blocks(int row, int column, u32 (&pairs)[BLOCKS]) const {
    static_assert(BLOCKS == 2 || BLOCKS == 4, "four lanes share the blocks out");
    const int place = threadIdx.x % 4;
    row += threadIdx.x % 32 / 4;
    if constexpr (VECTOR < 4) {
#pragma unroll
      for (int i = 0; i < BLOCKS; ++i) store<2>(row, column + 8 * i + 2 * place, pairs + i);
    } else if constexpr (BLOCKS == 2) {
      trade<1>(pairs[0], pairs[1]);
      store<4>(row, column + place % 2 * 8 + place / 2 * 4, pairs);
    } else {
      trade<1>(pairs[0], pairs[1]);
      trade<1>(pairs[2], pairs[3]);
      trade<2>(pairs[0], pairs[2]);
      trade<2>(pairs[1], pairs[3]);
      store<8>(row, column + 8 * place, pairs);
    }
  }

  // Of two lanes DISTANCE apart, the lower ends with both `first`s and the higher with both `second`s.
  template <int DISTANCE> static DEVICE void trade(u32& first, u32& second) {
    const bool higher = threadIdx.x & DISTANCE;
    const u32 received = __shfl_xor_sync(~0u, higher ? first : second, DISTANCE);
    first = higher ? received : first;
    second = higher ? second : received;
  }
};
