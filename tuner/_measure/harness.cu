// Makes test data and judges results. It shares no code with the templates, and uses no tensor core.
using u8 = unsigned char;
using u16 = unsigned short;
using u64 = unsigned long long;

// harness.py declares the enums and the macro FOR_EACH_FUNCTION from the tables, above this.
static_assert(TYPE_COUNT == 8, "read, write and compare must handle the new type");
static_assert(SCALING_COUNT == 4, "a_factor and b_factor must handle the new scaling");
static_assert(PROLOGUE_COUNT == 2, "reference must handle the new prologue");
static_assert(WEIGHTS_COUNT == 8, "unpack must handle the new weight format");

#define FOR_EACH(i, count) \
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x)

__device__ float decode_fp8(int bits, int mantissa_bits, int bias) {
  const int exponent = (bits & 0x7F) >> mantissa_bits, mantissa = bits % (1 << mantissa_bits);
  if (mantissa_bits == 3 ? (bits & 0x7F) == 0x7F : exponent == 31) return __int_as_float(0x7FFFFFFF);
  const float unit = __int_as_float((127 + max(exponent, 1) - bias - mantissa_bits) << 23);
  return (bits & 0x80 ? -unit : unit) * (mantissa + (exponent ? 1 << mantissa_bits : 0));
}

// tf32 is rounded to the nearest, as it is before it is multiplied.
__device__ float read(const void* data, u64 i, int type) {
  float value;
  switch (type) {
    case BF16: return __uint_as_float((unsigned)((const u16*)data)[i] << 16);
    case FP16: asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const u16*)data)[i])); return value;
    case E4M3: return decode_fp8(((const u8*)data)[i], 3, 7);
    case E5M2: return decode_fp8(((const u8*)data)[i], 2, 15);
    case INT8: return ((const signed char*)data)[i];
    case TF32: return __uint_as_float((((const unsigned*)data)[i] + 0x1000) & ~0x1FFFu);
    default: return ((const float*)data)[i];
  }
}

// A 32-bit value gets its last bit set, so that it is never half-way between two of tf32's.
__device__ void write(void* data, u64 i, int type, float value) {
  const unsigned bits = __float_as_uint(value);
  u16 half = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  if (type == FP16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
#if __CUDA_ARCH__ >= 890
  if (type == E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(half) : "f"(value));
  if (type == E5M2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(half) : "f"(value));
#endif
  if (type == INT8) half = max(-128, min(127, __float2int_rn(value)));
  if (type == BF16 || type == FP16) ((u16*)data)[i] = half;
  else if (type == TF32 || type == FP32) ((unsigned*)data)[i] = bits | 1;
  else ((u8*)data)[i] = half;
}

// SplitMix64's finaliser.
__device__ u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

__device__ u64 random_bits(u64 seed, u64 i) { return scramble(scramble(seed + 1) + i * 0x9E3779B97F4A7C15ull); }

template <class T> __device__ void add_to(T* total, T value) {
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0 && value != 0) atomicAdd(total, value);
}

// Of values that are not negative, which are ordered as their bits are.
__device__ void raise_to(float* largest, float value) {
  for (int distance = 16; distance; distance /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  if (threadIdx.x % 32 == 0 && value > 0) atomicMax((int*)largest, __float_as_int(value));
}

// It never passes 5.8 deviations.
__device__ float random_normal(u64 seed, u64 i, float deviation) {
  const u64 bits = random_bits(seed, i);
  const float radius = sqrtf(fabsf(2 * __logf(((bits >> 40) + 1) * 0x1p-24f)));
  return deviation * radius * __cosf((bits & 0xFFFFFF) * 0x1p-24f * 6.2831853f);
}

extern "C" __global__ void fill_normal(void* data, u64 count, u64 seed, float deviation, int type) {
  FOR_EACH(i, count) write(data, i, type, random_normal(seed, i, deviation));
}

// Neighbouring rows differ in size, so that a norm which takes the wrong row's factor shows.
extern "C" __global__ void fill_uneven_rows(void* data, u64 count, u64 seed, float deviation, int type, u64 K) {
  FOR_EACH(i, count) write(data, i, type, random_normal(seed, i, deviation / (1 << i / K % 3)));
}

extern "C" __global__ void fill_scales(float* data, u64 count, u64 seed, float largest) {
  FOR_EACH(i, count) data[i] = largest * (0.5f + (random_bits(seed, i) >> 40) * 0x1p-25f);
}

extern "C" __global__ void fill_bytes(u8* data, u64 count, u64 seed) {
  FOR_EACH(i, count) data[i] = random_bits(seed, i) >> 56;
}

// A packed weight's side table, in lines of `pitch`: scales of up to `largest`, and after each line of those any
// zero points below `codes`. With no `largest`, the positions of two in each four.
extern "C" __global__ void fill_side(u16* data, u64 count, u64 seed, u64 pitch, float largest, int type, int codes) {
  FOR_EACH(i, count) {
    const u64 bits = random_bits(seed, i);
    if (largest == 0) {
      data[i] = 0x4444;
      for (int four = 0; four < 4; ++four)
        data[i] ^= (0x489CDE >> 4 * ((bits >> 16 * four) % 65536 % 6) & 15) << 4 * four;
    } else if (codes && i / pitch % 2) {
      data[i] = (bits >> 40) % codes;
    } else {
      write(data, i, type, largest * (0.5f + (bits >> 40) * 0x1p-25f));
    }
  }
}

// Scales of 4-bit floats, as unsigned 8-bit floats: from a quarter of `largest` to the whole, rounded down.
extern "C" __global__ void fill_fp4_scales(u8* data, u64 count, u64 seed, float largest, int fraction_bits) {
  FOR_EACH(i, count) {
    const int bits = __float_as_int(largest * (0.25f + 3 * (random_bits(seed, i) >> 40) * 0x1p-26f));
    data[i] = (bits >> 23 - fraction_bits) - (128 - (128 >> fraction_bits) << fraction_bits);
  }
}

// Where a bit of element `k` of a bf12 row lies, counting bits from the row's start. `bit` is its place in a bf16.
__device__ u64 bf12_place(unsigned k, unsigned bit) {
  const unsigned pair = k / 8 % 4, at = k % 2 * 16 + bit, borrowed = (bit + 1) % 16 / 4;
  const unsigned piece = pair < 3 ? pair : borrowed, within = pair < 3 ? at : (at + 28 - 4 * borrowed) % 32;
  return (((u64)k / 32 * 3 + piece) * 4 + k / 2 % 4) * 32 + within;
}

// The codes of normal values, for `count` runs of 32 of K. A deviation of 2^-114 keeps their exponents to four bits.
extern "C" __global__ void fill_bf12_codes(unsigned* data, u64 count, u64 seed) {
  FOR_EACH(i, count) {
    unsigned words[12] = {};
#pragma unroll
    for (unsigned k = 0; k < 32; ++k) {
      u16 code;
      write(&code, 0, BF16, random_normal(seed, 32 * i + k, 0x1p-114f));
#pragma unroll
      for (unsigned bit = 0; bit < 16; ++bit)
        if (bit < 11 || bit == 15) words[bf12_place(k, bit) / 32] |= (code >> bit & 1u) << bf12_place(k, bit) % 32;
    }
    for (int word = 0; word < 12; ++word) data[12 * i + word] = words[word];
  }
}

// The records of `count` rows, and their corrections: one in each of as many equal stretches of the weight. Scales
// bring the codes to at most `deviation`. A correction is twice that or more, so that the loss of one shows.
extern "C" __global__ void fill_bf12_table(unsigned* data, u64 count, u64 seed, u64 K, u64 corrections,
                                           float deviation) {
  const u64 stretch = count * K / corrections;
  const auto position = [&](u64 i) { return i < corrections ? i * stretch + random_bits(seed, i) % stretch : ~0ull; };
  FOR_EACH(n, count) {
    const auto k_of = [&](u64 i) { return position(i) / K == n ? (unsigned)(position(i) % K) : ~0u; };
    u64 i = n * K / stretch < corrections ? n * K / stretch : corrections;
    i += position(i) < n * K;
    const unsigned exponent = (__float_as_uint(deviation) >> 23) + 114 - random_bits(~seed, n) % 2;
    unsigned* record = data + 4 * n;
    record[0] = (exponent << 7) * 0x10001, record[1] = k_of(i), record[2] = 2 * (count - n) + i, record[3] = 0;
    for (; k_of(i) != ~0u; ++i) {
      unsigned* correction = data + 4 * count + 2 * i;
      const float value = random_normal(~seed, count + i, deviation);
      u16 bits;
      write(&bits, 0, BF16, value + copysignf(2 * deviation, value));
      correction[0] = bits, correction[1] = k_of(i + 1);
    }
  }
}

// Changes if any byte does: each pair of them, and each left over at an end, is weighted by an odd number.
extern "C" __global__ void checksum(const u8* data, u64 size, u64* total) {
  const auto weight = [](const void* at) { return (u64)at * 0x9E3779B97F4A7C15ull | 1; };
  const u64 head = (u64)data % 2;
  const u16* pairs = (const u16*)(data + head);
  u64 sum = 0;
  FOR_EACH(i, (size - head) / 2) sum += pairs[i] * weight(pairs + i);
  if (blockIdx.x == 0 && threadIdx.x == 0)
    sum += head * data[0] * weight(data) + (size - head) % 2 * data[size - 1] * weight(data + size - 1);
  add_to(total, sum);
}

// Strides are in elements. Pointers that the problem lacks are null. `ends` has the row at which each expert stops.
struct Case {
  const void *a, *b, *c, *bias, *addend, *norm_weight;
  const float *a_scale, *b_scale, *out_scale;
  const int* ends;
  u64 M, N, K, batch, a_m, a_k, b_n, b_k;
  int type, out_type, side_type, scaling, function, is_gated, weights, group_size, zero_points, experts;
  float alpha, beta, norm_epsilon, relative, absolute, floor, largest;
};

// What an RMS norm multiplies row m by, beside its weight.
__device__ double norm_factor(const Case& p, u64 m) {
  double squares = 0;
  for (u64 k = 0; k < p.K; ++k) squares += (double)read(p.a, m * p.K + k, p.type) * read(p.a, m * p.K + k, p.type);
  return 1 / sqrt(squares / p.K + p.norm_epsilon);
}

__device__ double a_factor(const Case& p, u64 m, u64 k) {
  if (p.norm_weight) return read(p.norm_weight, k, p.type);
  return p.scaling == SCALING_NONE ? 1
                                   : p.a_scale[p.scaling == SCALING_TENSOR ? 0
                                               : p.scaling == SCALING_ROW  ? m
                                                                           : k / 128 * p.M + m];
}

__device__ double b_factor(const Case& p, u64 expert, u64 n, u64 k) {
  if (p.scaling == SCALING_NONE) return 1;
  if (p.scaling != SCALING_BLOCK) return p.b_scale[p.scaling == SCALING_TENSOR ? expert : expert * p.N + n];
  return p.b_scale[(expert * ((p.N + 127) / 128) + n / 128) * ((p.K + 127) / 128) + k / 128];
}

// Element k of a row of 4-bit floats, times its scale.
__device__ float unpack_fp4(const Case& p, const unsigned* row, const u16* side, u64 pitch, unsigned k) {
  const unsigned places[4][4] = {{6, 7, 8, 15}, {9, 10, 11, 18}, {12, 13, 14, 21}, {4, 0, 1, 3}};
  const float magnitudes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  const unsigned word = row[k / 32 * 4 + k / 2 % 4], group = k / p.group_size;
  int code = 0;
  for (int bit = 0; bit < 4; ++bit) code |= (word >> (places[k / 8 % 4][bit] + k % 2 * 16) % 32 & 1) << bit;
  const int byte = side[group / 2 * pitch] >> group % 2 * 8 & 255;
  const float scale = p.weights == WEIGHTS_MXFP4 ? ldexpf(1, byte - 127) : ldexpf(8 + byte % 8, byte / 8 - 18);
  return (code & 8 ? -scale : scale) * magnitudes[code % 8];
}

__device__ double unpack_bf12(const Case& p, u64 rows, u64 n, unsigned k) {
  const unsigned *codes = (const unsigned*)p.b + 64, *row = codes + n * (p.K / 8 * 3);
  const unsigned* record = codes + rows * (p.K / 8 * 3) + 4 * n;
  const unsigned* correction = record + 2 * (u64)record[2];
  for (unsigned at = record[1]; at <= k; at = correction[1], correction += 2)
    if (at == k) return read(correction, 0, BF16);
  u16 code = 0;
  for (unsigned bit = 0; bit < 16; ++bit)
    if (bit < 11 || bit == 15) code |= (row[bf12_place(k, bit) / 32] >> bf12_place(k, bit) % 32 & 1) << bit;
  return (double)read(&code, 0, BF16) * read(record, 0, BF16);
}

// B[k, n] of a packed weight, as docs/serving.md defines it. `n` counts through the rows of every expert.
__device__ double unpack(const Case& p, u64 n, unsigned k) {
  const int bits = p.weights == WEIGHTS_INT4 || p.weights == WEIGHTS_MXFP4 || p.weights == WEIGHTS_NVFP4 ? 4 : 8;
  const u64 rows = p.N * (p.experts ? p.experts : 1), pitch = (rows + 7) / 8 * 8;
  if (p.weights == WEIGHTS_BF12) return unpack_bf12(p, rows, n, k);
  const u8 *codes = (const u8*)p.b + 256, *row = codes + n * (p.K * bits / 8);
  const u16 *table = (const u16*)(codes + rows * (p.K * bits / 8)), *side = table + n;
  if (p.weights == WEIGHTS_MXFP4) return unpack_fp4(p, (const unsigned*)row, side, pitch, k);
  if (p.weights == WEIGHTS_NVFP4)
    return (double)unpack_fp4(p, (const unsigned*)row, side, pitch, k) * ((const float*)(table + p.K / 32 * pitch))[n];
  if (p.weights == WEIGHTS_SPARSE) {
    const int positions = (side[k / 16 * pitch] ^ 0x4444) >> k % 16 / 4 * 4;
    return positions % 4 == k % 4       ? read(row, k / 4 * 2, p.type)
           : positions / 4 % 4 == k % 4 ? read(row, k / 4 * 2 + 1, p.type)
                                        : 0;
  }
  const unsigned fields = 32 / bits, together = p.type <= FP16 ? 2 : 4, within = k % (4 * fields);
  const unsigned word = k / (4 * fields) * 4 + within / together % 4,
                 field = within % together * (fields / together) + within / (4 * together);
  const int code = ((const unsigned*)row)[word] >> field * bits & (1 << bits) - 1;
  side += k / p.group_size * (1 + p.zero_points) * pitch;
  const float value =
      p.weights == WEIGHTS_E4M3 ? decode_fp8(code, 3, 7) : code - (p.zero_points ? side[pitch] : 1 << bits - 1);
  const float scaled = value * read(side, 0, p.type == BF16 ? BF16 : FP16);
  if (p.type > FP16) return scaled;
  u16 rounded;
  write(&rounded, 0, p.type, scaled);
  return read(&rounded, 0, p.type);
}

__device__ double b_value(const Case& p, u64 batch, u64 expert, u64 n, u64 k) {
  if (p.weights != WEIGHTS_DENSE) return unpack(p, expert * p.N + n, k);
  return read(p.b, (batch + expert) * p.N * p.K + n * p.b_n + k * p.b_k, p.type) * b_factor(p, expert, n, k);
}

// The scaled product in fp64, kept as fp32 or int32, for the rows from `first` to `end`. Each block of 256 threads
// makes 64 x 64 of it.
extern "C" __global__ void __launch_bounds__(256)
reference(const Case p, float* product, u64 expert, u64 first, u64 end) {
  __shared__ double a_tile[16][65], b_tile[16][65];
  const u64 M = p.M, N = p.N, K = p.K, batch = blockIdx.y;
  const u64 columns = (N + 63) / 64, m0 = first + blockIdx.x / columns * 64, n0 = blockIdx.x % columns * 64;
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  __shared__ double factors[64];
  if (threadIdx.x < 64)
    factors[threadIdx.x] = p.norm_weight && m0 + threadIdx.x < end ? norm_factor(p, m0 + threadIdx.x) : 1;
  double sums[4][4] = {};
  for (u64 k0 = 0; k0 < K; k0 += 16) {
    for (int i = y; i < 64; i += 16) {
      const u64 k = k0 + x, m = m0 + i, n = n0 + i;
      a_tile[x][i] =
          k < K && m < end ? read(p.a, batch * M * K + m * p.a_m + k * p.a_k, p.type) * a_factor(p, m, k) : 0;
      b_tile[x][i] = k < K && n < N ? b_value(p, batch, expert, n, k) : 0;
    }
    __syncthreads();
    for (int k = 0; k < 16; ++k)
      for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) sums[i][j] += a_tile[k][y + 16 * i] * b_tile[k][x + 16 * j];
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 4; ++j) {
      const u64 m = m0 + y + 16 * i, n = n0 + x + 16 * j;
      sums[i][j] *= factors[y + 16 * i];
      if (m < end && n < N)
        product[(batch * M + m) * N + n] =
            p.out_type == INT32 ? __int_as_float((int)(long long)sums[i][j]) : (float)sums[i][j];
    }
}

// A value, and how far from it a correct kernel may be.
struct Bounded { float value, slack; };
constexpr float FP32_SLACK = 0x1p-21f;  // a few roundings
constexpr float STEEPEST = 1.13f;       // of any activation

__device__ u64 expert_of(const Case& p, u64 row) {
  int low = 0, high = p.experts - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (row < p.ends[middle]) high = middle;
    else low = middle + 1;
  }
  return low;
}

__device__ Bounded affine(const Case& p, const float* product, u64 row, u64 n) {
  if (p.alpha == 1 && !p.bias && !p.addend && p.scaling == SCALING_NONE) return {product[row * p.N + n], p.absolute};
  const float sum = p.alpha * product[row * p.N + n],
              bias = p.bias ? read(p.bias, expert_of(p, row) * p.N + n, p.side_type) : 0;
  const float addend = p.addend ? p.beta * read(p.addend, row * p.N + n, p.side_type) : 0;
  return {sum + addend + bias, fabsf(p.alpha) * p.absolute + FP32_SLACK * (fabsf(sum) + fabsf(addend) + fabsf(bias))};
}

// The definition of each activation's function. One that is missing here is a compile error.
namespace formula {
__device__ float identity(float x) { return x; }
__device__ float relu(float x) { return x < 0 ? 0 : x; }
__device__ float gelu(float x) { return 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x))); }
__device__ float gelu_erf(float x) { return x * normcdff(x); }
__device__ float silu(float x) { return x / (1 + expf(-x)); }
}

__device__ float apply(int function, float x) {
#define CASE(number, name) if (function == number) return formula::name(x);
  FOR_EACH_FUNCTION(CASE)
#undef CASE
  __trap();
}

__device__ Bounded activated(const Case& p, const float* product, u64 row, u64 n) {
  const auto [x, slack] = affine(p, product, row, n);
  // The identity and ReLU add no error of their own.
  const bool is_exact = p.function == FUNCTION_IDENTITY || p.function == FUNCTION_RELU;
  const Bounded gate{apply(p.function, x), is_exact ? slack : STEEPEST * slack + 4 * FP32_SLACK * fabsf(x)};
  if (!p.is_gated) return gate;
  const Bounded up = affine(p, product, row, n + p.N / 2);
  return {gate.value * up.value, gate.slack * (fabsf(up.value) + up.slack) + fabsf(gate.value) * up.slack};
}

// The absolute maximum before scaling must lie between `least_amax` and `most_amax`.
struct Tally {
  u64 wrong, unwritten, last_wrong;
  double error_squares, reference_squares;
  float least_amax, most_amax;
};

// Unless `marks` is null, it gets a byte for each element of C, which is 1 where that is wrong.
extern "C" __global__ void compare(const Case p, const float* product, Tally* total, u8* marks) {
  const u64 width = p.is_gated ? p.N / 2 : p.N;
  const int bytes = p.out_type <= FP16 ? 2 : p.out_type <= INT8 ? 1 : 4;
  Tally tally = {};
  FOR_EACH(i, p.batch * p.M * width) {
    float want, error, allowed = 0;
    if (p.out_type == INT32) {
      const long long exact = ((const int*)product)[i];
      want = exact, error = fabsf((float)(((const int*)p.c)[i] - exact));
    } else {
      const bool needs_place = p.bias || p.is_gated;  // a 64-bit division is slow
      auto [value, slack] = activated(p, product, needs_place ? i / width : 0, needs_place ? i % width : i);
      if (p.out_scale) {
        tally.least_amax = fmaxf(tally.least_amax, fabsf(value) * (1 - FP32_SLACK) - slack);
        tally.most_amax = fmaxf(tally.most_amax, fabsf(value) * (1 + FP32_SLACK) + slack);
        slack = (slack + FP32_SLACK * fabsf(value)) * *p.out_scale;
        value = fmaxf(-p.largest, fminf(p.largest, value * *p.out_scale));
      }
      want = value, error = fabsf(read(p.c, i, p.out_type) - want);
      allowed = slack + p.relative * (fabsf(want) + slack) + p.floor;
    }
    const bool is_wrong = !(error <= allowed);  // written so that NaN fails
    if (is_wrong) ++tally.wrong, tally.last_wrong = i;
    if (marks) marks[i] = is_wrong;
    tally.unwritten += bytes == 1   ? ((const u8*)p.c)[i] == 0xFF
                       : bytes == 2 ? ((const u16*)p.c)[i] == 0xFFFF
                                    : ((const int*)p.c)[i] == -1;
    tally.error_squares += (double)error * error;
    tally.reference_squares += (double)want * want;
  }
  if (tally.wrong) atomicMax(&total->last_wrong, tally.last_wrong);
  add_to(&total->wrong, tally.wrong);
  add_to(&total->unwritten, tally.unwritten);
  add_to(&total->error_squares, tally.error_squares);
  add_to(&total->reference_squares, tally.reference_squares);
  raise_to(&total->least_amax, tally.least_amax);
  raise_to(&total->most_amax, tally.most_amax);
}
