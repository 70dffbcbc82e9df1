// For kernels whose operands go from global memory straight to mma.sync, with B on its 16-row side.
//% include "common/epilogue/patch.cuh"

// Zeros unless `inside`. What is read ONCE stays out of L1, and with EVICT_FIRST soon leaves L2.
template <bool ONCE, bool EVICT_FIRST = false> DEVICE uint4 load(const void* from, bool inside) {
  uint4 v = {};
#define LOAD(options, extras) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" options \
               ".v4.b32 {%0, %1, %2, %3}, [%4]" extras "; }" \
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(from), "r"((int)inside), "l"(evict_first_policy()))
  if constexpr (ONCE && EVICT_FIRST) LOAD(".L1::no_allocate.L2::cache_hint.L2::128B", ", %6");
  else if constexpr (ONCE) LOAD(".L1::no_allocate.L2::128B", "");
  else LOAD("", "");
#undef LOAD
  return v;
}

// Adds up, in their order, the sums of a block's warps over their parts of K, and stores the tile of BN at (m, n).
// It uses 512 bytes of dynamic shared memory for each patch of each warp.
template <int WARPS, int BN, int SLABS, int PATCHES>
DEVICE void store_totals(const Accumulator (&acc)[SLABS][PATCHES][4], const Extras& extras, OutElement* c_data, i64 ldc,
                         int M, int N, int m, int n) {
  extern __shared__ Quad sums[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < SLABS * PATCHES; ++i)
    sums[(i * WARPS + warp) * 32 + lane] = Patch<true>::of(acc[i / PATCHES][i % PATCHES], 0);
  __syncthreads();
  const Output c = make_output(c_data, ldc, M, min(N, n + BN)).of_batch(extras, grid_batch());
  Epilogue epilogue(extras, M, N);
  for (int i = warp; i < SLABS * PATCHES; i += WARPS) {
    Quad sum = {};
#pragma unroll
    for (int other = 0; other < WARPS; ++other) sum = sum + sums[(i * WARPS + other) * 32 + lane];
    Patch<true>::store(epilogue, c, m, n + i / PATCHES * 16, i % PATCHES, sum);
  }
  epilogue.record_maximum();
}
