/* Reports what the header chooses and resolves, as a flat list of numbers. It makes no driver call. */
#include "gemm_tuner.h"

#ifdef __cplusplus
extern "C"
#endif
int probe(const char* gpu, int sm_count, const int64_t* in, int64_t* out) {
  int64_t symbols[GT__SYMBOLS], *start = out;
  const gt__kernel* kernel;
  gt_context context;
  gt_choice choice;
  int step, i, side;
  gt_problem p = gt_dense_problem(in[0], in[1], in[2], (gt_dtype)in[3], (gt_layout)in[4], (CUdeviceptr)in[5],
                                  (CUdeviceptr)in[6], (CUdeviceptr)in[7]);
  p.out_dtype = (gt_dtype)in[12], p.scaling = (gt_scaling)in[13], p.epilogue = (int)in[14], p.fast_accum = (int)in[15];
  p.batch = in[16], p.alpha = 0.5f, p.beta = -2;
  p.a_scale = 256, p.b_scale = 512, p.out_scale = 768, p.amax = 1024, p.bias = 1280, p.addend = 1536;
  p.weights = (gt_weights)in[17], p.group_size = (int)in[18], p.zero_points = (int)in[19];
  p.experts = (int)in[20], p.expert_rows = 1792;
  p.prologue = (gt_prologue)in[21], p.norm_weight = 2048, p.norm_epsilon = 0.25f;
  gt_make_dense(&p);
  p.lda += in[8], p.ldb += in[9], p.ldc += in[10];
  gt_init_for_lookup(&context, gpu, sm_count);
  choice = gt_lookup(&context, &p);
  *out++ = choice.match, *out++ = choice.entry, *out++ = choice.use_cublaslt, *out++ = choice.measured;
  if (choice.cublaslt_algorithm) {
    *out++ = (int64_t)choice.cublaslt_version, *out++ = (int64_t)choice.workspace_bytes;
    memcpy(out, choice.cublaslt_algorithm, 64);
    out += 8;
  }
  if (choice.entry < 0 || choice.use_cublaslt) return (int)(out - start);

  *out++ = (int64_t)choice.workspace_bytes;
  kernel = &gt__kernels[gt__entries[choice.entry].kernel];
  gt__bind(symbols, &context, &p, (CUdeviceptr)in[11]);
  for (step = kernel->first_step; step < kernel->first_step + kernel->steps; ++step) {
    const gt__step* s = &gt__steps[step];
    gt__launch launch;
    gt__resolve(&launch, s, symbols);
    for (side = 0; side < 3; ++side) *out++ = launch.grid[side], *out++ = s->block[side], *out++ = s->cluster[side];
    *out++ = s->shared_bytes, *out++ = s->dependent_launch;
    for (i = 0; i < s->arguments; ++i) {
      const gt__argument* argument = &gt__arguments[s->first_argument + i];
      const gt__value* value = &launch.values[i];
      *out++ = argument->type, *out++ = value->value;
      if (argument->type == GT__TENSOR_MAP) *out++ = argument->dtype, *out++ = argument->swizzle_bytes;
      for (side = 0; side < argument->rank; ++side)
        *out++ = (int64_t)value->shape[side], *out++ = value->box[side], *out++ = (int64_t)value->stride_bytes[side];
    }
  }
  return (int)(out - start);
}

#ifdef __cplusplus
extern "C"
#endif
int describe_weight(const char* header, int64_t size_bytes, int64_t* in_out) {
  gt_problem p = gt_dense_problem(1, in_out[0], in_out[1], (gt_dtype)in_out[2], GT_NT, 0, 0, 0);
  gt_status status;
  p.experts = (int)in_out[3];
  status = gt_set_packed_weight(&p, header, (size_t)size_bytes);
  in_out[0] = p.weights, in_out[1] = p.group_size, in_out[2] = p.zero_points, in_out[3] = p.out_dtype, in_out[4] = p.scaling;
  return (int)status;
}
