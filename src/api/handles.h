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

struct alignas(8) MaskingChoice {
  hushring_masking scheme = HUSHRING_MASK_OWN_EXPONENTS;
  int parameter = 0;

  // Nothing if allreduces are to be sealed. Throws for a choice that does not exist.
  std::optional<hear::Options> options() const;
};

}  // namespace hushring::api

struct hushring_comm {
  std::shared_ptr<hushring::Communicator> communicator;
  hushring::OnDemandGpu* gpu = nullptr;
  std::atomic<hushring::Algorithm> algorithm{};
  std::atomic<hushring::api::MaskingChoice> masking;
};

struct hushring_request {
  std::weak_ptr<hushring::Communicator> communicator;  // once it is destroyed, the operation is no longer pending
  hushring::OnDemandGpu* gpu = nullptr;
  bool persistent = false;
  hushring::Operation operation;
};
