// printf_test beside | prepared: a kernel that can print releases one that spins, which is loaded from bare PTX.
#include "check.h"

constexpr char kSpin[] = R"(.version 8.0
.target sm_80
.address_size 64
.visible .entry spin(.param .u64 flag) {
  .reg .u64 address; .reg .u32 value; .reg .pred clear;
  ld.param.u64 address, [flag];
again:
  ld.volatile.u32 value, [address];
  setp.eq.u32 clear, value, 0;
  @clear bra again;
  ret;
})";

__global__ void prints(volatile int* flag) {
  if (!flag) printf("no flag\n");
  *flag = 1;
}

int main(int, char** argv) {
  int* flag;
  cudaStream_t first, second;
  OK(cudaMallocHost(&flag, sizeof(int)));
  OK(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
  OK(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
  cudaLibrary_t library;
  cudaKernel_t spin;
  OK(cudaLibraryLoadData(&library, kSpin, nullptr, nullptr, 0, nullptr, nullptr, 0));
  OK(cudaLibraryGetKernel(&spin, library, "spin"));
  run_scenario(argv[1], {{"beside", [] {}}, {"prepared", [&] { prints<<<1, 1, 0, second>>>(flag); }}});
  OK(cudaDeviceSynchronize());

  *flag = 0;
  void* arguments[] = {&flag};
  OK(cudaLaunchKernel(spin, 1, 1, arguments, 0, first));
  prints<<<1, 1, 0, second>>>(flag);
  OK(cudaDeviceSynchronize());
}
