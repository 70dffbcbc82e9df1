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
  GT_USE_CUBLASLT,    /* Nothing was launched: cuBLASLt is faster here. gt_lookup gives its tuned algorithm. */
  GT_MISS,            /* Nothing was launched: no entry fits. Use your own GEMM. */
  GT_NEEDS_WORKSPACE, /* Nothing was launched: give gt_lookup's workspace_bytes, aligned to 256. */
  GT_INVALID_ARGUMENT,
  GT_DRIVER_ERROR,
  GT_OTHER_PACKING    /* The weight was packed in a format version that these kernels do not read. */
} gt_status;

typedef enum { GT_BF16, GT_FP16, GT_E4M3, GT_E5M2, GT_INT8, GT_TF32, GT_FP32, GT_INT32 } gt_dtype;
/* The scales are fp32: one each; [m] and [n]; or [ceil(k/128), m] and [ceil(n/128), ceil(k/128)]. */
typedef enum { GT_SCALING_NONE, GT_SCALING_TENSOR, GT_SCALING_ROW, GT_SCALING_BLOCK } gt_scaling;
/* The terms of an epilogue, to be joined with |. GT_GATED_SILU makes C n/2 wide. */
enum { GT_ALPHA = 1, GT_BETA = 2, GT_BIAS = 4, GT_RELU = 8, GT_GELU = 16, GT_SILU = 32, GT_GATED_SILU = 64 };
/* Whether A and B are stored transposed. GT_NT has B stored [n,k], as the weight of a linear layer is. */
typedef enum { GT_NT, GT_NN, GT_TN, GT_TT } gt_layout;
typedef enum { GT_WEIGHTS_DENSE, GT_WEIGHTS_INT4, GT_WEIGHTS_INT8, GT_WEIGHTS_E4M3, GT_WEIGHTS_SPARSE } gt_weights;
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
} gt_choice;

/* ---- The table. Names that start with gt__ or GT__ are private. ---- */

/* An expression is an index into gt__nodes. An operator's operands are expressions, and a symbol's number is `left`. */
enum { GT__NUMBER, GT__SYMBOL, GT__ADD, GT__SUB, GT__MUL, GT__DIV, GT__CEIL_DIV, GT__MIN, GT__MAX };
enum { GT__M, GT__N, GT__K, GT__BATCH, GT__LDA, GT__LDB, GT__LDC, GT__SM_COUNT, GT__CLUSTER_SMS,
       GT__A, GT__B, GT__C, GT__WORKSPACE, GT__A_SCALE, GT__B_SCALE, GT__OUT_SCALE, GT__AMAX, GT__BIAS,
       GT__ADDEND, GT__ALPHA, GT__BETA, GT__EXPERT_ROWS, GT__STRIDE_A, GT__STRIDE_B, GT__STRIDE_C, GT__SYMBOLS };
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
typedef struct { const uint64_t* cubin; int first_step, steps, first_precondition, preconditions, workspace_bytes; } gt__kernel;
typedef struct { const char* name; int sm_count; } gt__card;
typedef struct {
  int card;
  int64_t m, n, k, batch;
  int dtype, out_dtype, scaling, epilogue, fast_accum, layout, weights, group_size, zero_points, experts;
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

/* ---- Choosing: no driver call. ---- */

/* Sets the leading dimensions and strides for operands with no padding. Call it after changing the epilogue. */
static inline void gt_make_dense(gt_problem* p) {
  p->lda = p->layout == GT_TN || p->layout == GT_TT ? p->m : p->k;
  p->ldb = p->layout == GT_NN || p->layout == GT_TN ? p->n : p->k;
  p->ldc = p->epilogue & GT_GATED_SILU ? p->n / 2 : p->n;
  p->stride_a = (int64_t)((uint64_t)p->m * (uint64_t)p->k), p->stride_b = (int64_t)((uint64_t)p->n * (uint64_t)p->k);
  p->stride_c = (int64_t)((uint64_t)p->m * (uint64_t)p->ldc);
}

/* One product with no epilogue. fp8 gets tensor scaling and a bf16 output, int8 an int32 one, and tf32 an fp32 one. */
static inline gt_problem gt_dense_problem(int64_t m, int64_t n, int64_t k, gt_dtype dtype, gt_layout layout,
                                          CUdeviceptr a, CUdeviceptr b, CUdeviceptr c) {
  const int fp8 = dtype == GT_E4M3 || dtype == GT_E5M2;
  gt_problem p;
  memset(&p, 0, sizeof p);
  p.m = m, p.n = n, p.k = k, p.dtype = dtype, p.layout = layout, p.a = a, p.b = b, p.c = c;
  p.out_dtype = fp8 ? GT_BF16 : dtype == GT_INT8 ? GT_INT32 : dtype == GT_TF32 ? GT_FP32 : dtype;
  p.scaling = fp8 ? GT_SCALING_TENSOR : GT_SCALING_NONE;
  p.batch = 1, p.alpha = p.beta = 1;
  gt_make_dense(&p);
  return p;
}

/* Describes B as a packed weight, whose bytes, header included, p->b points to on the device. `header` is the first
 * 36 of them on the host, and `size_bytes` counts them all. n, k and dtype must be the weight's already.
 * int8 activations get tensor scaling and a bf16 output. */
static inline gt_status gt_set_packed_weight(gt_problem* p, const void* header, size_t size_bytes) {
  struct { uint32_t version, n, k, dtype, weights, group_size, zero_points; } h;
  uint64_t span;
  if (!p || !header || size_bytes < 256 || memcmp(header, "GEMMPACK", 8) != 0) return GT_INVALID_ARGUMENT;
  memcpy(&h, (const char*)header + 8, sizeof h);
  if (h.version != GT_PACKING_VERSION) return GT_OTHER_PACKING;
  if (h.n != p->n || h.k != p->k || h.dtype != (uint32_t)p->dtype || p->layout != GT_NT) return GT_INVALID_ARGUMENT;
  span = h.weights == GT_WEIGHTS_SPARSE ? 16 : h.group_size;
  if (h.weights < GT_WEIGHTS_INT4 || h.weights > GT_WEIGHTS_SPARSE || span < 1 || span > 128 || h.zero_points > 1) return GT_INVALID_ARGUMENT;
  if (size_bytes != 256 + (uint64_t)h.n * h.k / (h.weights == GT_WEIGHTS_INT4 ? 2 : 1) + h.k / span * (1 + h.zero_points) * ((h.n + 7ull) / 8 * 16))
    return GT_INVALID_ARGUMENT;
  p->weights = (gt_weights)h.weights, p->group_size = (int)h.group_size, p->zero_points = (int)h.zero_points;
  if (p->out_dtype == GT_INT32) p->out_dtype = GT_BF16;
  if (p->dtype == GT_INT8 && p->scaling == GT_SCALING_NONE) p->scaling = GT_SCALING_TENSOR;
  return GT_SUCCESS;
}

/* Readies a context for gt_lookup alone, on a machine that need have no GPU. */
static inline void gt_init_for_lookup(gt_context* context, const char* gpu_name, int sm_count) {
  int i;
  memset(context, 0, sizeof *context);
  context->card = -1;
  context->sm_count = sm_count;
  for (i = 0; i < GT__CARDS; ++i)
    if (gt__cards[i].sm_count == sm_count && strcmp(gt__cards[i].name, gpu_name) == 0) context->card = i;
}

static inline int64_t gt__evaluate(int expression, const int64_t* symbols) {
  const gt__node* node = &gt__nodes[expression];
  int64_t a, b;
  if (node->kind == GT__NUMBER) return node->left;
  if (node->kind == GT__SYMBOL) return symbols[node->left];
  a = gt__evaluate((int)node->left, symbols);
  b = gt__evaluate((int)node->right, symbols);
  switch (node->kind) {
    case GT__ADD: return a + b;
    case GT__SUB: return a - b;
    case GT__MUL: return a * b;
    case GT__DIV: return a / b - (a % b != 0 && (a < 0) != (b < 0));
    case GT__CEIL_DIV: return a / b + (a % b != 0 && (a < 0) == (b < 0));
    case GT__MIN: return a < b ? a : b;
    default: return a > b ? a : b;
  }
}

static inline int64_t gt__bits(float value) {
  int32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline void gt__bind(int64_t* symbols, const gt_context* context, const gt_problem* p, CUdeviceptr workspace) {
  symbols[GT__M] = p->m, symbols[GT__N] = p->n, symbols[GT__K] = p->k, symbols[GT__BATCH] = p->batch;
  symbols[GT__LDA] = p->lda, symbols[GT__LDB] = p->ldb, symbols[GT__LDC] = p->ldc;
  symbols[GT__A] = (int64_t)p->a, symbols[GT__B] = (int64_t)p->b, symbols[GT__C] = (int64_t)p->c;
  symbols[GT__SM_COUNT] = symbols[GT__CLUSTER_SMS] = context->sm_count;
  symbols[GT__WORKSPACE] = (int64_t)workspace;
  symbols[GT__A_SCALE] = (int64_t)p->a_scale, symbols[GT__B_SCALE] = (int64_t)p->b_scale;
  symbols[GT__OUT_SCALE] = (int64_t)p->out_scale, symbols[GT__AMAX] = (int64_t)p->amax;
  symbols[GT__BIAS] = (int64_t)p->bias, symbols[GT__ADDEND] = (int64_t)p->addend;
  symbols[GT__ALPHA] = gt__bits(p->alpha), symbols[GT__BETA] = gt__bits(p->beta);
  symbols[GT__EXPERT_ROWS] = (int64_t)p->expert_rows;
  symbols[GT__STRIDE_A] = p->stride_a, symbols[GT__STRIDE_B] = p->stride_b, symbols[GT__STRIDE_C] = p->stride_c;
}

/* Preconditions bound each symbol before any arithmetic uses it, so they are tried in order. */
static inline int gt__admits(const gt__kernel* kernel, const int64_t* symbols) {
  int i;
  for (i = 0; i < kernel->preconditions; ++i) {
    const gt__precondition* rule = &gt__preconditions[kernel->first_precondition + i];
    const int64_t value = gt__evaluate(rule->value, symbols);
    if (value % rule->multiple_of != 0 || value < rule->minimum || value > rule->maximum) return 0;
  }
  return 1;
}

static inline int gt__is_nearer(int64_t tuned, int64_t other, int64_t m) {
  const int64_t near = tuned > m ? tuned - m : m - tuned, far = other > m ? other - m : m - other;
  return near < far || (near == far && tuned > other);
}

static inline int gt__is_as_tuned(const gt_problem* p) {
  gt_problem dense = *p;
  gt_make_dense(&dense);
  if (p->batch > 1 && (p->stride_a != dense.stride_a || p->stride_b != dense.stride_b || p->stride_c != dense.stride_c)) return 0;
  return p->lda == dense.lda && p->ldb == dense.ldb && p->ldc == dense.ldc &&
         (p->a | p->b | p->c | p->bias | p->addend | p->a_scale | p->b_scale) % 256 == 0;
}

/* The exact entry; else the nearest tuned M within a factor of GT_MAX_M_RATIO whose kernel admits the operands. */
static inline gt_choice gt_lookup(const gt_context* context, const gt_problem* p) {
  const gt__entry* best;
  int64_t symbols[GT__SYMBOLS];
  gt_choice choice;
  int i;
  memset(&choice, 0, sizeof choice);
  choice.entry = -1;
  gt__bind(symbols, context, p, 0);
  for (i = 0; i < GT__ENTRIES; ++i) {
    const gt__entry* e = &gt__entries[i];
    if (e->n != p->n || e->k != p->k || e->card != context->card) continue;
    if (e->dtype != (int)p->dtype || e->layout != (int)p->layout || e->out_dtype != (int)p->out_dtype) continue;
    if (e->scaling != (int)p->scaling || e->epilogue != p->epilogue || e->fast_accum != !!p->fast_accum || e->batch != p->batch) continue;
    if (e->weights != (int)p->weights || e->group_size != p->group_size || e->zero_points != !!p->zero_points) continue;
    if (e->experts != p->experts) continue;
    if (p->m < 1 || p->m > GT_MAX_M_RATIO * e->m || e->m > GT_MAX_M_RATIO * p->m) continue;
    if (choice.entry >= 0 && !gt__is_nearer(e->m, choice.tuned_m, p->m)) continue;
    if (e->kernel >= 0 && !gt__admits(&gt__kernels[e->kernel], symbols)) continue;
    choice.entry = i, choice.tuned_m = e->m;
  }
  if (choice.entry < 0) return choice;
  best = &gt__entries[choice.entry];
  choice.match = best->m == p->m ? GT_MATCH_EXACT : GT_MATCH_NEAREST;
  choice.use_cublaslt = best->kernel < 0;
  if (best->kernel >= 0) {
    choice.workspace_bytes = (size_t)gt__evaluate(gt__kernels[best->kernel].workspace_bytes, symbols);
  } else if (best->m == p->m && gt__is_as_tuned(p)) {
    choice.cublaslt_algorithm = best->algorithm;
    choice.cublaslt_version = best->cublaslt_version;
    choice.workspace_bytes = best->cublaslt_workspace_bytes;
  }
  return choice;
}

/* One argument with its expressions worked out. */
typedef struct {
  int64_t value;
  cuuint64_t shape[GT__MAX_RANK], stride_bytes[GT__MAX_RANK];
  cuuint32_t box[GT__MAX_RANK];
} gt__value;

typedef struct { unsigned grid[3]; gt__value values[GT__MAX_ARGUMENTS]; } gt__launch;

static inline void gt__resolve(gt__launch* launch, const gt__step* step, const int64_t* symbols) {
  int i, side;
  for (side = 0; side < 3; ++side) launch->grid[side] = (unsigned)gt__evaluate(step->grid[side], symbols);
  for (i = 0; i < step->arguments && i < GT__MAX_ARGUMENTS; ++i) {
    const gt__argument* argument = &gt__arguments[step->first_argument + i];
    gt__value* value = &launch->values[i];
    memset(value, 0, sizeof *value);
    value->value = gt__evaluate(argument->value, symbols);
    for (side = 0; side < argument->rank && side < GT__MAX_RANK; ++side) {
      value->shape[side] = (cuuint64_t)gt__evaluate(argument->shape[side], symbols);
      value->box[side] = (cuuint32_t)gt__evaluate(argument->box[side], symbols);
      if (side + 1 < argument->rank) value->stride_bytes[side] = (cuuint64_t)gt__evaluate(argument->stride_bytes[side], symbols);
    }
  }
}

/* ---- Launching. ---- */

static inline void gt_destroy(gt_context* context) {
  int i;
  for (i = 0; i < GT__KERNELS; ++i)
    if (context->modules[i]) cuModuleUnload(context->modules[i]);
  memset(context, 0, sizeof *context);
  context->card = -1;
}

static inline int gt__cluster_size(const gt__step* step) { return step->cluster[0] * step->cluster[1] * step->cluster[2]; }

/* Everything but the stream and dependent launch. `attributes` has room for two. */
static inline void gt__configure(CUlaunchConfig* config, CUlaunchAttribute* attributes, const gt__step* step, const unsigned* grid) {
  memset(attributes, 0, 2 * sizeof *attributes);
  memset(config, 0, sizeof *config);
  config->gridDimX = grid[0], config->gridDimY = grid[1], config->gridDimZ = grid[2];
  config->blockDimX = (unsigned)step->block[0], config->blockDimY = (unsigned)step->block[1];
  config->blockDimZ = (unsigned)step->block[2], config->sharedMemBytes = (unsigned)step->shared_bytes;
  config->attrs = attributes;
  if (gt__cluster_size(step) > 1) {
    CUlaunchAttribute* cluster = &attributes[config->numAttrs++];
    cluster->id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster->value.clusterDim.x = (unsigned)step->cluster[0];
    cluster->value.clusterDim.y = (unsigned)step->cluster[1];
    cluster->value.clusterDim.z = (unsigned)step->cluster[2];
  }
}

static inline CUresult gt__limit_cluster_sms(int* sms, CUfunction function, const gt__step* step) {
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config;
  CUresult result;
  unsigned grid[3];
  int side, clusters = 0;
  for (side = 0; side < 3; ++side) grid[side] = (unsigned)step->cluster[side];
  gt__configure(&config, attributes, step, grid);
  result = cuOccupancyMaxActiveClusters(&clusters, function, &config);
  if (clusters * gt__cluster_size(step) < *sms) *sms = clusters * gt__cluster_size(step);
  return result;
}

static inline CUresult gt__load(gt_context* context, int index) {
  const gt__kernel* kernel = &gt__kernels[index];
  CUresult result = cuModuleLoadData(&context->modules[index], kernel->cubin);
  int i;
  context->cluster_sms[index] = context->sm_count;
  for (i = kernel->first_step; result == CUDA_SUCCESS && i < kernel->first_step + kernel->steps; ++i) {
    result = cuModuleGetFunction(&context->functions[i], context->modules[index], gt__steps[i].entry);
    if (result == CUDA_SUCCESS)
      result = cuFuncSetAttribute(context->functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gt__steps[i].shared_bytes);
    if (result == CUDA_SUCCESS && gt__cluster_size(&gt__steps[i]) > 1)
      result = gt__limit_cluster_sms(&context->cluster_sms[index], context->functions[i], &gt__steps[i]);
  }
  return result;
}

/* Loads the kernels for the current context's GPU, and may be called during graph capture.
 * It succeeds on a GPU that the bundle lacks, where every problem is then a miss. */
static inline gt_status gt_init(gt_context* context) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CUresult result = CUDA_SUCCESS;
  CUdevice device;
  char name[256];
  int sm_count, i;
  gt_init_for_lookup(context, "", 0);
  if (cuCtxGetDevice(&device) != CUDA_SUCCESS || cuDeviceGetName(name, (int)sizeof name, device) != CUDA_SUCCESS ||
      cuDeviceGetAttribute(&sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device) != CUDA_SUCCESS)
    return GT_DRIVER_ERROR;
  gt_init_for_lookup(context, name, sm_count);
  cuThreadExchangeStreamCaptureMode(&mode);
  for (i = 0; result == CUDA_SUCCESS && i < GT__ENTRIES; ++i) {
    const gt__entry* e = &gt__entries[i];
    if (e->card == context->card && e->kernel >= 0 && !context->modules[e->kernel]) result = gt__load(context, e->kernel);
  }
  if (result != CUDA_SUCCESS) gt_destroy(context);
  cuThreadExchangeStreamCaptureMode(&mode);
  return result == CUDA_SUCCESS ? GT_SUCCESS : GT_DRIVER_ERROR;
}

static inline CUtensorMapDataType gt__map_type(int dtype) {
  if (dtype == GT_BF16) return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  if (dtype == GT_FP16) return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  return dtype == GT_TF32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

static inline CUresult gt__encode(CUtensorMap* map, const gt__argument* argument, const gt__value* value) {
  const cuuint32_t ones[GT__MAX_RANK] = {1, 1, 1, 1, 1};
  const int width = argument->swizzle_bytes;
  return cuTensorMapEncodeTiled(
      map, gt__map_type(argument->dtype),
      (cuuint32_t)argument->rank, (void*)(uintptr_t)value->value, value->shape, value->stride_bytes, value->box, ones,
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      width == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : width == 64 ? CU_TENSOR_MAP_SWIZZLE_64B :
      width == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static inline CUresult gt__run(CUfunction function, const gt__step* step, const int64_t* symbols, CUstream stream) {
  /* cuda.h aligns a tensor map only from C11 and C++11 on, so these are aligned by hand. */
  unsigned char storage[(GT__MAX_ARGUMENTS + 1) * sizeof(CUtensorMap)];
  CUtensorMap* maps = (CUtensorMap*)(((uintptr_t)storage + 127) & ~(uintptr_t)127);
  int32_t narrow[GT__MAX_ARGUMENTS];
  void* parameters[GT__MAX_ARGUMENTS];
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config;
  gt__launch launch;
  int i;
  gt__resolve(&launch, step, symbols);
  for (i = 0; i < step->arguments && i < GT__MAX_ARGUMENTS; ++i) {
    const gt__argument* argument = &gt__arguments[step->first_argument + i];
    narrow[i] = (int32_t)launch.values[i].value;
    parameters[i] = argument->type == GT__I32 ? (void*)&narrow[i] : (void*)&launch.values[i].value;
    if (argument->type == GT__TENSOR_MAP) {
      const CUresult result = gt__encode(&maps[i], argument, &launch.values[i]);
      if (result != CUDA_SUCCESS) return result;
      parameters[i] = &maps[i];
    }
  }
  gt__configure(&config, attributes, step, launch.grid);
  config.hStream = stream;
  if (step->dependent_launch) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  return cuLaunchKernelEx(&config, function, parameters, NULL);
}

/* Enqueues the product on `stream`. It allocates nothing and never waits, so it can be captured in a graph.
 * Calls that may run at the same time need workspaces of their own. An empty C succeeds with no launch. */
static inline gt_status gt_gemm(const gt_context* context, const gt_problem* p, CUdeviceptr workspace,
                                size_t workspace_bytes, CUstream stream) {
  const gt__kernel* kernel;
  int64_t symbols[GT__SYMBOLS];
  gt_problem dense;
  gt_choice choice;
  int i;
  if (!context || !p || p->m < 0 || p->n < 0 || p->k < 0 || p->batch < 0) return GT_INVALID_ARGUMENT;
  if (p->m == 0 || p->n == 0 || p->batch == 0) return GT_SUCCESS;
  dense = *p;
  gt_make_dense(&dense);
  if (p->lda < dense.lda || p->ldb < dense.ldb || p->ldc < dense.ldc) return GT_INVALID_ARGUMENT;
  if (!p->c || (p->k > 0 && (!p->a || !p->b))) return GT_INVALID_ARGUMENT;
  if ((p->epilogue & GT_BIAS && !p->bias) || (p->epilogue & GT_BETA && p->beta != 0 && !p->addend)) return GT_INVALID_ARGUMENT;
  if (p->scaling > GT_SCALING_TENSOR && (!p->a_scale || (!p->b_scale && !p->weights))) return GT_INVALID_ARGUMENT;
  if (p->experts < 0 || !p->experts != !p->expert_rows) return GT_INVALID_ARGUMENT;
  if (p->batch > 1 && p->stride_c < dense.ldc) return GT_INVALID_ARGUMENT;
  /* A value that the key does not ask for would be passed over in silence. */
  if ((!(p->epilogue & GT_ALPHA) && p->alpha != 1) || (!(p->epilogue & GT_BIAS) && p->bias) || (!(p->epilogue & GT_BETA) && p->addend))
    return GT_INVALID_ARGUMENT;
  if ((p->scaling == GT_SCALING_NONE && (p->a_scale || p->b_scale)) || (p->weights && p->b_scale)) return GT_INVALID_ARGUMENT;
  if (p->out_dtype != GT_E4M3 && p->out_dtype != GT_E5M2 && (p->out_scale || p->amax)) return GT_INVALID_ARGUMENT;
  choice = gt_lookup(context, p);
  if (choice.match == GT_MATCH_MISS) return GT_MISS;
  if (choice.use_cublaslt) return GT_USE_CUBLASLT;
  if (choice.workspace_bytes && (!workspace || workspace % 256 || workspace_bytes < choice.workspace_bytes))
    return GT_NEEDS_WORKSPACE;
  kernel = &gt__kernels[gt__entries[choice.entry].kernel];
  if (!context->functions[kernel->first_step]) return GT_INVALID_ARGUMENT; /* not from gt_init */
  gt__bind(symbols, context, p, workspace);
  symbols[GT__CLUSTER_SMS] = context->cluster_sms[kernel - gt__kernels];
  for (i = kernel->first_step; i < kernel->first_step + kernel->steps; ++i)
    if (gt__run(context->functions[i], &gt__steps[i], symbols, stream) != CUDA_SUCCESS) return GT_DRIVER_ERROR;
  return GT_SUCCESS;
}

#endif
