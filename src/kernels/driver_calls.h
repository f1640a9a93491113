// Functions of CUDA's driver API. They are looked up through the runtime rather than linked, so that the library loads
// where there is no driver.
#pragma once

#include <cuda.h>

#include "kernels/cuda_handles.h"

namespace hushring {

template <class Function>
class DriverCall {
 public:
  // In its form of CUDA 12.0.
  explicit DriverCall(const char* name) : name_(name) {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    checkCuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableLegacyStream), name);
#else
    checkCuda(cudaGetDriverEntryPoint(name, &function, cudaEnableLegacyStream), name);
#endif
    if (!function) throw Error(Error::kCuda, "the driver lacks ", name);
    function_ = reinterpret_cast<Function*>(function);
  }

  template <class... Arguments>
  bool attempt(Arguments... arguments) const {
    return function_(arguments...) == CUDA_SUCCESS;
  }

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    const CUresult status = function_(arguments...);
    if (status != CUDA_SUCCESS) throw Error(Error::kCuda, name_, ": driver error ", static_cast<int>(status));
  }

 private:
  const char* name_;
  Function* function_;
};

// Declares `name` for that function. Its `attempt` returns whether the call succeeded, and its call operator throws.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared
#define HUSHRING_DRIVER_CALL(name, function) \
  const DriverCall<decltype(function)> name { #function }
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace hushring
