// Writes C from registers.
struct Output {
  // This many elements divide C's address, `ld` and `columns`.
  static constexpr int VECTOR = {{ c_vector }};
  OutElement* data;
  i64 ld;
  int rows, columns;
  i64 offset = 0;  // from the first product of a batch to this one

  DEVICE Output of_batch(const Extras& extras, int batch) const {
    return BATCHED ? Output{data + batch * extras.stride_c, ld, rows, columns, batch * extras.stride_c} : *this;
  }

  // COUNT neighbours in a row, from a column that COUNT divides.
  template <int COUNT> DEVICE void store(int row, int column, const u32* words) const {
    constexpr int PIECE = COUNT < VECTOR ? COUNT : VECTOR;
    OutElement* to = data + row * ld + column;
#pragma unroll
    for (int i = 0; i < COUNT; i += PIECE)
      store_if<PIECE * OUT_BYTES>(row < rows && column + i < columns, to + i, words + i * OUT_BYTES / 4,
                                  i * OUT_BYTES % 4);
  }

  // The same, for values that are yet to be rounded.
  template <int COUNT> DEVICE void store_values(int row, int column, const float (&values)[COUNT]) const {
    u32 words[(COUNT * OUT_BYTES + 3) / 4] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i += OUT_BYTES == 4 ? 1 : 2)
      words[i * OUT_BYTES / 4] |=
          OUT_BYTES == 4 ? bits_of(values[i]) : round_pair(values[i], values[(i + 1) % COUNT]) << i * OUT_BYTES % 4 * 8;
    store<COUNT>(row, column, words);
  }

  // A predicate, where `if` might give a branch, across which the compiler would overlap nothing.
  template <int BYTES> static DEVICE void store_if(int inside, OutElement* to, const u32* p, int first_byte) {
#define IF_INSIDE(store) "{ .reg .pred inside; setp.ne.b32 inside, %0, 0; @inside " store "; }"
    if constexpr (BYTES == 16)
      asm volatile(IF_INSIDE("st.global.v4.b32 [%1], {%2, %3, %4, %5}")
                   :: "r"(inside), "l"(to), "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]));
    else if constexpr (BYTES == 8)
      asm volatile(IF_INSIDE("st.global.v2.b32 [%1], {%2, %3}") :: "r"(inside), "l"(to), "r"(p[0]), "r"(p[1]));
    else if constexpr (BYTES == 4)
      asm volatile(IF_INSIDE("st.global.b32 [%1], %2") :: "r"(inside), "l"(to), "r"(p[0]));
    else if constexpr (BYTES == 2)
      asm volatile(IF_INSIDE("st.global.b16 [%1], %2") :: "r"(inside), "l"(to), "h"((u16)(p[0] >> 8 * first_byte)));
    else
      asm volatile(IF_INSIDE("st.global.b8 [%1], %2") :: "r"(inside), "l"(to), "r"(p[0] >> 8 * first_byte));
#undef IF_INSIDE
  }

  // BLOCKS 16-bit blocks of 8 x 8, side by side, of which each lane holds a pair as the tensor cores leave it.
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
