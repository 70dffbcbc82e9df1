/* ---- Choosing: no driver call. ---- */

/* Sets the leading dimensions and strides for operands with no padding. Call it after changing the epilogue. */
static inline void gt_make_dense(gt_problem* p) {
  p->lda = p->layout == GT_TN || p->layout == GT_TT ? p->m : p->k;
  p->ldb = p->layout == GT_NN || p->layout == GT_TN ? p->n : p->k;
  p->ldc = p->epilogue & GT__GATED ? p->n / 2 : p->n;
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

/* The bits that a packed weight has for each element, or 0 if this is no packed format. */
static inline unsigned gt__code_bits(uint32_t weights) {
  return /* CODE_BITS */;
}

/* Whether every type, layout, scaling, format and term is one that this header defines. */
static inline int gt__is_known(const gt_problem* p) {
  return /* IS_KNOWN */;
}

/* Describes B as a packed weight, whose bytes, header included, p->b points to on the device. `header` is the first
 * 36 of them on the host, or 40 for bf12, and `size_bytes` counts them all. n, k, dtype and any experts must be set
 * already. int8 activations get tensor scaling and a bf16 output. */
static inline gt_status gt_set_packed_weight(gt_problem* p, const void* header, size_t size_bytes) {
  struct { uint32_t version, n, k, dtype, weights, group_size, zero_points; } h;
  uint32_t corrections;
  uint64_t span, side_bytes;
  if (!p || !header || size_bytes < 256 || memcmp(header, "GEMMPACK", 8) != 0) return GT_INVALID_ARGUMENT;
  memcpy(&h, (const char*)header + 8, sizeof h);
  if (h.version < 1 || h.version > GT_PACKING_VERSION) return GT_OTHER_PACKING;
  if (h.n != (uint64_t)p->n * (uint64_t)(p->experts ? p->experts : 1)) return GT_INVALID_ARGUMENT;
  if (h.k != p->k || h.dtype != (uint32_t)p->dtype || p->layout != GT_NT) return GT_INVALID_ARGUMENT;
  span = h.weights == GT_WEIGHTS_SPARSE ? 16 : h.weights == GT_WEIGHTS_BF12 ? 32 : h.group_size;
  if (h.weights == GT_WEIGHTS_MXFP4 || h.weights == GT_WEIGHTS_NVFP4) span *= 2;
  if (!gt__code_bits(h.weights) || span < 1 || span > 128 || h.zero_points > 1) return GT_INVALID_ARGUMENT;
  side_bytes = h.k / span * (1 + h.zero_points) * ((h.n + 7ull) / 8 * 16);
  if (h.weights == GT_WEIGHTS_NVFP4) side_bytes += 4ull * h.n;
  if (h.weights == GT_WEIGHTS_BF12) {
    memcpy(&corrections, (const char*)header + 36, sizeof corrections);
    side_bytes = 16ull * h.n + 8ull * corrections;
  }
  if (size_bytes != 256 + (uint64_t)h.n * h.k * gt__code_bits(h.weights) / 8 + side_bytes) return GT_INVALID_ARGUMENT;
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
  /* BIND_ARGUMENTS */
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

static inline int64_t gt__ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }

/* The most that an entry's kernel should take at m, by its tiles and waves. */
static inline double gt__predict_us(const gt__entry* e, int64_t m) {
  const int64_t tuned_tiles = gt__ceil_div(e->m, e->tile_rows) * e->tiles_in_row;
  const int64_t tiles = gt__ceil_div(m, e->tile_rows) * e->tiles_in_row, waves = gt__ceil_div(tiles, e->tiles_at_once);
  const double by_tiles = (double)tiles / (double)tuned_tiles;
  const double by_waves = (double)waves / (double)gt__ceil_div(tuned_tiles, e->tiles_at_once);
  const double shrunk = (double)(waves * e->tiles_at_once) / (double)tuned_tiles;
  return e->time_us * (tiles < tuned_tiles ? (shrunk < 1 ? shrunk : 1) : by_tiles > by_waves ? by_tiles : by_waves);
}

enum { GT__MEASURED, GT__SAFE, GT__UNSAFE, GT__TOO_FAR };

/* An entry's claim on an m. The lowest wins, field by field. */
typedef struct { int standing; double cost; int64_t minus_m, first_m; } gt__claim;

static inline gt__claim gt__claim_of(const gt__entry* e, int64_t m) {
  gt__claim claim = {GT__MEASURED, 0, 0, 0};
  claim.first_m = e->first_m;
  if (e->first_m ? e->first_m <= m && m <= e->last_m : m == e->m) return claim;
  claim.minus_m = -e->m, claim.cost = (double)(e->m > m ? e->m - m : m - e->m);
  if (e->invariant) claim.standing = GT__TOO_FAR;
  else if (e->weights) claim.standing = GT__SAFE, claim.cost = gt__predict_us(e, m);
  else if (m > GT_MAX_M_RATIO * e->m || e->m > GT_MAX_M_RATIO * m) claim.standing = GT__TOO_FAR;
  else claim.standing = e->kernel < 0 || (e->first_safe_m <= m && m <= e->last_safe_m) ? GT__SAFE : GT__UNSAFE;
  return claim;
}

static inline int gt__precedes(const gt__claim* a, const gt__claim* b) {
  if (a->standing != b->standing) return a->standing < b->standing;
  if (a->cost < b->cost || a->cost > b->cost) return a->cost < b->cost;
  return a->minus_m != b->minus_m ? a->minus_m < b->minus_m : a->first_m < b->first_m;
}

static inline int gt__is_as_tuned(const gt_problem* p) {
  gt_problem dense = *p;
  gt_make_dense(&dense);
  if (p->batch > 1 && (p->stride_a != dense.stride_a || p->stride_b != dense.stride_b || p->stride_c != dense.stride_c))
    return 0;
  return p->lda == dense.lda && p->ldb == dense.ldb && p->ldc == dense.ldc &&
         (p->a | p->b | p->c | p->bias | p->addend | p->a_scale | p->b_scale) % 256 == 0;
}

/* Of the entries whose kernels admit the operands, takes the one tuned for m, or else the interval that has m. Failing
 * those it takes the nearest within a factor of GT_MAX_M_RATIO, and says to use cuBLASLt unless ours should still win.
 * A packed weight gets the kernel that should be fastest, however far. */
static inline gt_choice gt_lookup(const gt_context* context, const gt_problem* p) {
  const gt__entry* best;
  int64_t symbols[GT__SYMBOLS];
  gt__claim claim, best_claim = {GT__TOO_FAR, 0, 0, 0};
  gt_choice choice;
  int i;
  memset(&choice, 0, sizeof choice);
  choice.entry = -1;
  if (p->m < 1 || p->m > 0xFFFFFFFFll) return choice;
  gt__bind(symbols, context, p, 0);
  for (i = 0; i < GT__ENTRIES; ++i) {
    const gt__entry* e = &gt__entries[i];
    if (e->n != p->n || e->k != p->k || e->card != context->card) continue;
    if (/* KEY_DIFFERS */) continue;
    claim = gt__claim_of(e, p->m);
    if (claim.standing == GT__TOO_FAR || !gt__precedes(&claim, &best_claim)) continue;
    if (e->kernel >= 0 && !gt__admits(&gt__kernels[e->kernel], symbols)) continue;
    choice.entry = i, best_claim = claim;
  }
  if (choice.entry < 0) return choice;
  best = &gt__entries[choice.entry];
  choice.match = best->m == p->m ? GT_MATCH_EXACT : GT_MATCH_NEAREST;
  choice.tuned_m = best->m, choice.measured = best_claim.standing == GT__MEASURED;
  choice.use_cublaslt = best->kernel < 0 || best_claim.standing == GT__UNSAFE;
  if (!choice.use_cublaslt) {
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
      if (side + 1 < argument->rank)
        value->stride_bytes[side] = (cuuint64_t)gt__evaluate(argument->stride_bytes[side], symbols);
    }
  }
}
