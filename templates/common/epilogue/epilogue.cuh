// What comes between a sum and its rounding, an element at a time, in fp32.
//% include "common/epilogue/activations.cuh"

enum class Scaling { NONE, TENSOR, ROW, BLOCK };

constexpr Scaling SCALING = Scaling::{{ scaling | upper }};
constexpr bool ALPHA = {{ alpha }}, BETA = {{ beta }}, BIAS = {{ bias }}, FUSED = {{ fused }};
constexpr bool GATED = {{ gated }}, BLOCK_SCALED = SCALING == Scaling::BLOCK;
// Whether two tiles may both make an element. The addend may be C itself, and block scales go by whole tiles.
//% if checksum
constexpr bool TILES_MAY_OVERLAP = false;  // a checksum would count it twice
//% else
constexpr bool TILES_MAY_OVERLAP = !BETA && !BLOCK_SCALED;
//% endif

// A gated weight has all its gate rows, then all its up rows. Tiles count them GROUP of each in turn, so that one
// thread has both. This gives the row of B for a column so counted.
template <int GROUP = 8> DEVICE int weight_row(int n, int N) {
  return GATED ? (u32)n / (2 * GROUP) * GROUP + (u32)n % GROUP + (u32)n / GROUP % 2 * (N / 2) : n;
}

DEVICE Output make_output(OutElement* data, i64 ld, int M, int N) { return {data, ld, M, N >> GATED}; }

// Make one only after `await_previous_kernel`, since it reads the scales.
struct Epilogue {
  Extras extras;
  int M, N;
  float factor = 1, out_factor = 1, largest = 0;

  DEVICE Epilogue(const Extras& extras, int M, int N) : extras(extras), M(M), N(N) {
    read_factor();
    if constexpr (OUT_BYTES == 1) out_factor = or_one(extras.out_scale);
  }

  DEVICE void read_factor() {
    factor = SCALING == Scaling::TENSOR ? or_one(extras.a_scale) * or_one(extras.b_scale) : 1;
    if constexpr (ALPHA) factor *= extras.alpha;
  }

  // `given` has those of the first expert.
  DEVICE void turn_to_expert(const Extras& given, i64 expert, int K) {
    const i64 scales = BLOCK_SCALED ? (i64)ceil_div(N, 128) * ceil_div(K, 128) : SCALING == Scaling::ROW ? N : 1;
//% set each = "4 * N" if is_bf12 else "N" if row_factors else "scales"
    if (given.b_scale) extras.b_scale = given.b_scale + expert * {{ each }};
    if constexpr (BIAS) extras.bias = given.bias + expert * N;
    read_factor();
  }

  static DEVICE float or_one(const float* scale) { return scale ? *scale : 1; }

  // The activation's input, for row `n` of B. The addend lies as C does, and is not read if beta is zero.
  // Loads of vectors are clamped, not skipped, so that the compiler can share them between elements.
  DEVICE float affine(const Output& c, int m, int n, float sum) const {
//% if row_factors
    sum *= extras.b_scale[min(n, N - 1)];  // the plan points this into the packed weight
//% endif
    if constexpr (SCALING == Scaling::ROW)
      sum *= extras.a_scale[min(m, M - 1)] * (PACKED ? 1 : extras.b_scale[min(n, N - 1)]);
    if constexpr (SCALING == Scaling::TENSOR || ALPHA) sum = __fmul_rn(sum, factor);
//% if beta
    if (m < M && n < N && extras.beta != 0)
      sum = fmaf(extras.beta, widen_side(extras.addend[c.offset + m * c.ld + n]), sum);
//% endif
//% if bias
    sum = __fadd_rn(sum, widen_side(extras.bias[min(n, N - 1)]));
//% endif
    return sum;
  }

  // C[m, n], ready to be rounded. Beyond C's edges the sums may be rubbish, which must stay out of the maximum.
  DEVICE float operator()(const Output& c, int m, int n, float sum, float up_sum = 0) {
    float value = activations::{{ activation_function }}(affine(c, m, n, sum));
    if constexpr (GATED) value *= affine(c, m, n + N / 2, up_sum);
    if constexpr (OUT_BYTES == 1) {
      if (m < c.rows && n < c.columns) largest = fmaxf(largest, fabsf(value));
      value *= out_factor;
    }
    return value;
  }

  // Called by whole warps. Floats that are not negative are ordered as their bits are.
  DEVICE void record_maximum() const {
//% if out_bytes == 1
    const int bits = __reduce_max_sync(~0u, __float_as_int(largest));
    if (threadIdx.x % 32 == 0 && extras.amax && bits) atomicMax((int*)extras.amax, bits);
//% endif
  }
};
