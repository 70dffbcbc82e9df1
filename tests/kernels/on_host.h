// Enough of CUDA for g++ to compile device code that one thread can run alone. Inline PTX is dropped.
#include <algorithm>
#include <cmath>
#include <cstring>

using std::max;
using std::min;
#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(threads)
#define __logf logf
#define __cosf cosf
#define normcdff(x) (0.5f * erfcf(-(x) / sqrtf(2)))
#define __trap __builtin_trap

struct Place { unsigned x, y; };
static Place threadIdx, blockIdx, blockDim{1}, gridDim{1};
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };

template <class To, class From> To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
#define __uint_as_float same_bits<float, unsigned>
#define __int_as_float same_bits<float, int>
#define __float_as_uint same_bits<unsigned, float>
#define __float_as_int same_bits<int, float>
#define __float2int_rn (int)lrintf

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned distance) {
  return ((unsigned long long)high << 32 | low) << distance % 32 >> 32;
}
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (((unsigned long long)y << 32 | x) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
// As mul.rn.bf16x2, for products that need no rounding.
inline unsigned multiply_exactly(unsigned a, unsigned b) {
  return __float_as_uint(__uint_as_float(a << 16) * __uint_as_float(b << 16)) >> 16 |
         __float_as_uint(__uint_as_float(a & 0xFFFF0000) * __uint_as_float(b & 0xFFFF0000));
}

// Declared only so that the rest of a file compiles.
inline void __syncthreads() { __trap(); }
template <class T> T __shfl_xor_sync(unsigned, T, int) { __trap(); }
template <class T, class U> void atomicAdd(T*, U) { __trap(); }
template <class T, class U> void atomicMax(T*, U) { __trap(); }
