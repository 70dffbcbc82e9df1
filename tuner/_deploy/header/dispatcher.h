/* Launches tuned GEMM kernels through the CUDA driver API. Made by `tune export --format bundle`; do not edit.
 * C99 or C++11; link with -lcuda. The kernels are embedded, so include this in one source file only.
 *
 *   gt_context context;
 *   gt_init(&context);                      once, with a CUDA context current
 *   gt_problem p = gt_dense_problem(m, n, k, GT_BF16, GT_NT, a, b, c);
 *   switch (gt_gemm(&context, &p, workspace, workspace_bytes, stream)) { ... }
 *   gt_destroy(&context);
 *
 * Everything is row-major: C[m,n] = activation(alpha (a_scale A[m,k]) (b_scale B[k,n]) + beta addend + bias).
 * C may be the addend itself, and overlaps no other input.
 */
#ifndef GEMM_TUNER_H
#define GEMM_TUNER_H

#include <cuda.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef enum {
  GT_SUCCESS = 0,
  GT_USE_CUBLASLT,    /* Nothing was launched: ours would not win here. gt_lookup may give a tuned algorithm. */
  GT_MISS,            /* Nothing was launched: no entry fits. Use your own GEMM. */
  GT_NEEDS_WORKSPACE, /* Nothing was launched: give gt_lookup's workspace_bytes, aligned to 256. */
  GT_INVALID_ARGUMENT,
  GT_DRIVER_ERROR,
  GT_OTHER_PACKING    /* The weight was packed in a format version that these kernels do not read. */
} gt_status;

typedef enum { /* DTYPE */ } gt_dtype;
/* The scales are fp32: one each; [m] and [n]; or [ceil(k/128), m] and [ceil(n/128), ceil(k/128)]. */
typedef enum { /* SCALING */ } gt_scaling;
/* The terms of an epilogue, to be joined with |. A gated activation makes C n/2 wide. */
enum { /* EPILOGUE */ };
/* Whether A and B are stored transposed. GT_NT has B stored [n,k], as the weight of a linear layer is. */
typedef enum { /* LAYOUT */ } gt_layout;
typedef enum { /* WEIGHTS */ } gt_weights;
typedef enum { /* PROLOGUE */ } gt_prologue;
typedef enum { GT_MATCH_MISS, GT_MATCH_NEAREST, GT_MATCH_EXACT } gt_match;

/* Start from gt_dense_problem, which also sets any fields that later versions add. */
typedef struct {
  int64_t m, n, k;
  gt_dtype dtype;
  gt_layout layout;
  CUdeviceptr a, b, c;
  int64_t lda, ldb, ldc; /* elements from one stored row to the next */
  gt_dtype out_dtype;
  gt_scaling scaling;
  int epilogue, fast_accum;
  int64_t batch, stride_a, stride_b, stride_c; /* elements from one product to the next */
  float alpha, beta;
  CUdeviceptr bias, addend;     /* the addend has C's strides */
  CUdeviceptr a_scale, b_scale; /* a null tensor scale is 1 */
  CUdeviceptr out_scale, amax;  /* one fp32 each, for an fp8 output; either may be null */
  gt_weights weights;           /* gt_set_packed_weight sets these three */
  int group_size, zero_points;
  int experts;                  /* if not 0, so many Bs lie stride_b apart, each with its own b_scale and bias */
  CUdeviceptr expert_rows;      /* an int32 for each: how many of A's rows, in turn, it takes */
  gt_prologue prologue;
  CUdeviceptr norm_weight;      /* for GT_PROLOGUE_RMS_NORM: k of A's type */
  float norm_epsilon;
} gt_problem;

typedef struct {
  gt_match match;
  int entry; /* its place in the manifest, or -1 */
  int64_t tuned_m;
  int use_cublaslt;
  /* A cublasLtMatmulAlgo_t, good only if cublasLtGetVersion() is cublaslt_version. It is NULL unless the match is
   * exact, the operands are dense and they are aligned to 256 bytes; then let cuBLASLt choose. */
  const void* cublaslt_algorithm;
  size_t cublaslt_version;
  size_t workspace_bytes;
  int measured; /* whether this m lies where the entry was raced */
} gt_choice;

/* ---- The table. Names that start with gt__ or GT__ are private. ---- */

/* An expression is an index into gt__nodes. An operator's operands are expressions, and a symbol's number is `left`. */
enum { GT__NUMBER, GT__SYMBOL, /* OPERATORS */ };
enum { /* SYMBOLS */, GT__SYMBOLS };
enum { GT__I32, GT__I64, GT__POINTER, GT__TENSOR_MAP };
#define GT__MAX_RANK 5

typedef struct { int kind; int64_t left, right; } gt__node;
typedef struct { int value; int64_t multiple_of, minimum, maximum; } gt__precondition;
typedef struct {
  int type, value; /* a tensor map's value is its address, and only it has the fields below */
  int dtype, swizzle_bytes, rank, shape[GT__MAX_RANK], stride_bytes[GT__MAX_RANK], box[GT__MAX_RANK];
} gt__argument;
typedef struct {
  const char* entry;
  int grid[3], block[3], cluster[3], shared_bytes, dependent_launch, first_argument, arguments;
} gt__step;
typedef struct {
  const uint64_t* cubin;
  int first_step, steps, first_precondition, preconditions, workspace_bytes;
} gt__kernel;
typedef struct { const char* name; int sm_count; } gt__card;
typedef struct {
  int card;
  int64_t m, n, k;
  int64_t first_m, last_m;           /* of a range's interval, or 0 for a point */
  int64_t first_safe_m, last_safe_m; /* where its kernel should win without having been raced */
  int invariant;                     /* it serves no M outside its interval */
  int64_t tile_rows, tiles_in_row, tiles_at_once;
  double time_us;
  int /* KEY */;
  int kernel; /* -1 where cuBLASLt won */
  uint64_t algorithm[8];
  size_t cublaslt_version, cublaslt_workspace_bytes;
} gt__entry;

/* TABLES */

/* Read-only after gt_init, so threads may share one. It belongs to the CUDA context that was current then. */
typedef struct {
  int card, sm_count;
  CUmodule modules[GT__KERNELS + 1];
  int cluster_sms[GT__KERNELS + 1]; /* the SMs that each kernel's clusters can fill at once */
  CUfunction functions[GT__STEPS + 1];
} gt_context;

/* CHOOSING */

/* LAUNCHING */

#endif
