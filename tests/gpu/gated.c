/* One block-scaled, gated product into fp8. `in` has the sizes, the addresses, and the workspace's size. */
#include "gemm_tuner.h"

int gated(const int64_t* in) {
  const CUdeviceptr* at = (const CUdeviceptr*)(in + 3);
  gt_problem p = gt_dense_problem(in[0], in[1], in[2], GT_E4M3, GT_NT, at[0], at[1], at[2]);
  gt_context context;
  gt_status status = gt_init(&context);
  p.out_dtype = GT_E4M3, p.scaling = GT_SCALING_BLOCK, p.epilogue = GT_GATED_SILU;
  p.a_scale = at[3], p.b_scale = at[4], p.out_scale = at[5], p.amax = at[6];
  gt_make_dense(&p);
  if (status == GT_SUCCESS) status = gt_gemm(&context, &p, at[7], (size_t)in[11], NULL);
  cuCtxSynchronize();
  gt_destroy(&context);
  return (int)status;
}
