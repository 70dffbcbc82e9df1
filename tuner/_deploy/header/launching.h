/* ---- Launching. ---- */

static inline void gt_destroy(gt_context* context) {
  int i;
  for (i = 0; i < GT__KERNELS; ++i)
    if (context->modules[i]) cuModuleUnload(context->modules[i]);
  memset(context, 0, sizeof *context);
  context->card = -1;
}

static inline int gt__cluster_size(const gt__step* step) {
  return step->cluster[0] * step->cluster[1] * step->cluster[2];
}

/* Everything but the stream and dependent launch. `attributes` has room for two. */
static inline void gt__configure(CUlaunchConfig* config, CUlaunchAttribute* attributes, const gt__step* step,
                                 const unsigned* grid) {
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
      result = cuFuncSetAttribute(context->functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  gt__steps[i].shared_bytes);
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
    if (e->card == context->card && e->kernel >= 0 && !context->modules[e->kernel])
      result = gt__load(context, e->kernel);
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
  if (!context || !p || p->m < 0 || p->n < 0 || p->k < 0 || p->batch < 0 || !gt__is_known(p))
    return GT_INVALID_ARGUMENT;
  if (p->m == 0 || p->n == 0 || p->batch == 0) return GT_SUCCESS;
  dense = *p;
  gt_make_dense(&dense);
  if (p->lda < dense.lda || p->ldb < dense.ldb || p->ldc < dense.ldc) return GT_INVALID_ARGUMENT;
  if (!p->c || (p->k > 0 && (!p->a || !p->b))) return GT_INVALID_ARGUMENT;
  if ((p->epilogue & GT_BIAS && !p->bias) || (p->epilogue & GT_BETA && p->beta != 0 && !p->addend))
    return GT_INVALID_ARGUMENT;
  if (p->scaling > GT_SCALING_TENSOR && (!p->a_scale || (!p->b_scale && !p->weights))) return GT_INVALID_ARGUMENT;
  if (p->experts < 0 || !p->experts != !p->expert_rows) return GT_INVALID_ARGUMENT;
  if (!p->prologue != !p->norm_weight) return GT_INVALID_ARGUMENT;
  if (p->batch > 1 && p->stride_c < dense.ldc) return GT_INVALID_ARGUMENT;
  /* A value that the key does not ask for would be passed over in silence. */
  if ((!(p->epilogue & GT_ALPHA) && p->alpha != 1) || (!(p->epilogue & GT_BIAS) && p->bias) ||
      (!(p->epilogue & GT_BETA) && p->addend))
    return GT_INVALID_ARGUMENT;
  if ((p->scaling == GT_SCALING_NONE && (p->a_scale || p->b_scale)) || (p->weights && p->b_scale))
    return GT_INVALID_ARGUMENT;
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
