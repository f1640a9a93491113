#include "mpi/profiling/memory.h"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace hushring::mpi {
namespace {

// Null without a driver.
template <class Function>
Function* fromDriver(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<Function*>(driver ? dlsym(driver, name) : nullptr);
}

// cuda.h renames some functions by macros, which the second step expands.
#define HUSHRING_QUOTE(name) #name
#define HUSHRING_DRIVER(name)                                                       \
  [] {                                                                              \
    static auto* const function = fromDriver<decltype(name)>(HUSHRING_QUOTE(name)); \
    return function;                                                                \
  }()

CUdeviceptr addressOf(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

void check(CUresult status) {
  if (status != CUDA_SUCCESS) throw Error(Error::kCuda, "copying a GPU's buffer failed with CUDA's error ", status);
}

// The thread that completes a request may never have used CUDA.
void requireContext(int ordinal) {
  CUcontext context = nullptr;
  check(HUSHRING_DRIVER(cuCtxGetCurrent)(&context));
  if (context) return;
  CUdevice device = 0;
  check(HUSHRING_DRIVER(cuDeviceGet)(&device, ordinal));
  check(HUSHRING_DRIVER(cuDevicePrimaryCtxRetain)(&context, device));
  check(HUSHRING_DRIVER(cuCtxSetCurrent)(context));
}

}  // namespace

int deviceOf(const void* pointer) {
  const auto query = HUSHRING_DRIVER(cuPointerGetAttributes);
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  int device = kHost;
  void* values[] = {&type, &device};
  if (!query || query(2, attributes, values, addressOf(pointer)) != CUDA_SUCCESS) return kHost;
  return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED ? device : kHost;
}

void copyBytes(void* to, const void* from, size_t bytes) {
  const int device = std::max(deviceOf(to), deviceOf(from));
  if (device == kHost) {
    std::memcpy(to, from, bytes);
    return;
  }
  requireContext(device);
  check(HUSHRING_DRIVER(cuMemcpy)(addressOf(to), addressOf(from), bytes));
  check(HUSHRING_DRIVER(cuStreamSynchronize)(nullptr));  // a copy to the GPU returns early
}

}  // namespace hushring::mpi
