// What a call brings beside its operands and sizes. A plain product's kernel has none of these parameters.
constexpr bool BATCHED = {{ batched }};
// Each expert has a B of its own, with its scales and its bias, and takes a run of the rows of A and C.
constexpr int EXPERTS = {{ experts }};
constexpr bool GROUPED = EXPERTS > 0;

struct Extras {
  const float *a_scale, *b_scale, *out_scale;
  float* amax;
  const SideElement *bias, *addend;
  float alpha, beta;
  int batch;
  i64 stride_a, stride_b, stride_c;
};

//% if fused or batched
#define EXTRA_PARAMETERS \
  , const float *a_scale, const float *b_scale, const float *out_scale, float *amax, const SideElement *bias, \
  const SideElement *addend, float alpha, float beta, int batch, i64 stride_a, i64 stride_b, i64 stride_c
#define EXTRAS Extras{a_scale, b_scale, out_scale, amax, bias, addend, alpha, beta, batch, stride_a, stride_b, stride_c}
//% else
#define EXTRA_PARAMETERS
#define EXTRAS Extras{}
//% endif

// For kernels that spread a batch along the grid's second side.
DEVICE int grid_batch() { return BATCHED ? blockIdx.y : 0; }
