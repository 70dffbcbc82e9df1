// Runs one bf16 product, C = A @ B.T, from a bundle inside a CUDA graph, and checks it on the host.
//
//   tune export --format bundle --out bundle
//   c++ -O2 -I bundle -I /usr/local/cuda/include examples/gemm.cpp -lcuda -o gemm
//   ./gemm 16 4096 4096
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "gemm_tuner.h"

static void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  cuGetErrorName(result, &name);
  std::fprintf(stderr, "The driver returned %s.\n", name);
  std::exit(1);
}

static float widen(uint16_t bf16) {
  const uint32_t bits = uint32_t{bf16} << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

struct Matrix {
  std::vector<uint16_t> host;
  CUdeviceptr device = 0;

  Matrix(int64_t rows, int64_t columns, unsigned seed) : host(static_cast<size_t>(rows * columns)) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    for (uint16_t& element : host) {
      const float value = normal(generator);
      uint32_t bits;
      memcpy(&bits, &value, sizeof bits);
      element = static_cast<uint16_t>(bits >> 16);
    }
    check(cuMemAlloc(&device, 2 * host.size()));
    check(cuMemcpyHtoD(device, host.data(), 2 * host.size()));
  }
};

// Over a sample of the elements, which keeps large shapes quick.
static double relative_error(const Matrix& a, const Matrix& b, const Matrix& c, size_t n, size_t k) {
  double errors = 0, norm = 0;
  for (size_t i = 0; i < c.host.size(); i += c.host.size() / 4099 + 1) {
    double exact = 0;
    for (size_t j = 0; j < k; ++j) exact += double{widen(a.host[i / n * k + j])} * widen(b.host[i % n * k + j]);
    errors += std::pow(widen(c.host[i]) - exact, 2);
    norm += exact * exact;
  }
  return std::sqrt(errors / norm);
}

int main(int argc, char** argv) {
  const int64_t m = argc == 4 ? atoll(argv[1]) : 0, n = m ? atoll(argv[2]) : 0, k = m ? atoll(argv[3]) : 0;
  if (m < 1 || n < 1 || k < 1) {
    std::fprintf(stderr, "usage: %s M N K\n", argv[0]);
    return 2;
  }
  CUdevice device;
  CUcontext cuda;
  CUstream stream;
  check(cuInit(0));
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&cuda, device));
  check(cuCtxSetCurrent(cuda));
  check(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  Matrix a(m, k, 1), b(n, k, 2), c(m, n, 3);

  gt_context context;
  if (gt_init(&context) != GT_SUCCESS) {
    std::fprintf(stderr, "The bundle's kernels did not load.\n");
    return 1;
  }
  const gt_problem problem = gt_dense_problem(m, n, k, GT_BF16, GT_NT, a.device, b.device, c.device);
  const gt_choice choice = gt_lookup(&context, &problem);
  CUdeviceptr workspace = 0;
  if (choice.workspace_bytes) check(cuMemAlloc(&workspace, choice.workspace_bytes));

  CUgraph graph;
  check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  const gt_status status = gt_gemm(&context, &problem, workspace, choice.workspace_bytes, stream);
  check(cuStreamEndCapture(stream, &graph));
  if (status == GT_USE_CUBLASLT || status == GT_MISS) {
    std::printf("%s: a real program would call cuBLASLt here.\n", status == GT_MISS ? "Not tuned" : "cuBLASLt won");
    return 0;
  }
  if (status != GT_SUCCESS) {
    std::fprintf(stderr, "gt_gemm returned %d.\n", static_cast<int>(status));
    return 1;
  }

  CUgraphExec replay;
  check(cuGraphInstantiate(&replay, graph, 0));
  check(cuGraphLaunch(replay, stream));
  check(cuStreamSynchronize(stream));
  check(cuMemcpyDtoH(c.host.data(), c.device, 2 * c.host.size()));
  gt_destroy(&context);

  const double error = relative_error(a, b, c, static_cast<size_t>(n), static_cast<size_t>(k));
  std::printf("Ran the kernel tuned for M=%lld. Relative error: %.1e\n", static_cast<long long>(choice.tuned_m), error);
  return error < 4e-3 ? 0 : 1;
}
