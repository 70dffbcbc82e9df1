/* A packed weight if there is a `header`, and otherwise experts. `in` has the sizes, the addresses, the count of
 * experts or of the weight's bytes, and the experts' rows. */
#include "gemm_tuner.h"

int serving(const int64_t* in, const void* header) {
  const CUdeviceptr* at = (const CUdeviceptr*)(in + 3);
  gt_problem p = gt_dense_problem(in[0], in[1], in[2], GT_BF16, GT_NT, at[0], at[1], at[2]);
  gt_context context;
  gt_status status = GT_SUCCESS;
  if (header) status = gt_set_packed_weight(&p, header, (size_t)in[6]);
  else p.experts = (int)in[6], p.expert_rows = at[4];
  if (status != GT_SUCCESS) return (int)status;
  status = gt_init(&context);
  if (status == GT_SUCCESS) status = gt_gemm(&context, &p, 0, 0, NULL);
  cuCtxSynchronize();
  gt_destroy(&context);
  return (int)status;
}
