// Ordering around wgmma (sm_90a). One instruction's step is 32 bytes of K.
//% include "common/base.cuh"

constexpr int STEP = 32 / ELEMENT_BYTES;

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// wgmma reads and writes registers behind the compiler's back; this keeps their uses on the right side of a fence or a
// wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value) :: "memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }
template <class T, int COUNT> DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(values[i]);
}
