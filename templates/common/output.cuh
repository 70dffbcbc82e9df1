// Rounds fp32 accumulators to the output type and writes them from registers.
using Element = u16;

DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.{{ out_type }}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

struct Output {
  Element* data;
  i64 ld;
  int rows, columns;

  DEVICE void store(int row, int column, float value) const {
    if (row < rows && column < columns) data[row * ld + column] = (Element)round_pair(value, 0.0f);
  }

  // `column` is even. PAIRED promises that every row starts on a 4-byte boundary.
  template <bool PAIRED> DEVICE void store_pair(int row, int column, float low, float high) const {
    if (PAIRED && row < rows && column + 1 < columns) {
      *(u32*)(data + row * ld + column) = round_pair(low, high);
    } else {
      store(row, column, low);
      if (!PAIRED) store(row, column + 1, high);
    }
  }

  // A warp's 16 x 8 block of accumulators, laid out alike by mma.sync and wgmma.
  template <bool PAIRED> DEVICE void store_16x8(int row, int column, const float* values) const {
    const int lane = threadIdx.x % 32;
    store_pair<PAIRED>(row + lane / 4, column + lane % 4 * 2, values[0], values[1]);
    store_pair<PAIRED>(row + lane / 4 + 8, column + lane % 4 * 2, values[2], values[3]);
  }
};
