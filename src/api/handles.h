// What the C API's handles point to, and the boundary that its calls pass through.
#pragma once

#include <hushring/hushring.h>

#include "coll/runtime.h"

namespace hushring::api {

// Keeps the exception being handled as this thread's last error.
hushring_status recordCurrentError() noexcept;

template <class Body>
hushring_status guarded(Body&& body) noexcept {
  try {
    body();
    return HUSHRING_SUCCESS;
  } catch (...) {
    return recordCurrentError();
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) throw Error(Error::kUsage, "the argument `", name, "` is null");
  return *pointer;
}

}  // namespace hushring::api

struct hushring_comm {
  std::shared_ptr<hushring::Communicator> communicator;
  hushring::OnDemandGpu* gpu = nullptr;
  std::atomic<hushring::Algorithm> algorithm{};
};

struct hushring_request {
  std::weak_ptr<hushring::Communicator> communicator;  // whose end leaves no operation pending
  hushring::OnDemandGpu* gpu = nullptr;
  bool persistent = false;
  hushring::Operation operation;
};
