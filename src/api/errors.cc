#include <cstdio>

#include "api/handles.h"

namespace hushring::api {
namespace {

thread_local char lastError[1024];

}  // namespace

hushring_status recordCurrentError() noexcept {
  try {
    const Error error = currentError();
    std::snprintf(lastError, sizeof lastError, "%s", error.what());
    switch (error.kind()) {
      case Error::kUsage:
        return HUSHRING_ERROR_USAGE;
      case Error::kSystem:
        return HUSHRING_ERROR_SYSTEM;
      case Error::kRemote:
        return HUSHRING_ERROR_PEER;
      case Error::kAuthentication:
        return HUSHRING_ERROR_AUTHENTICATION;
      case Error::kCuda:
        return HUSHRING_ERROR_CUDA;
      case Error::kInternal:
        break;
    }
    return HUSHRING_ERROR_INTERNAL;
  } catch (...) {
    std::snprintf(lastError, sizeof lastError, "out of memory");
    return HUSHRING_ERROR_SYSTEM;
  }
}

}  // namespace hushring::api

const char* hushring_last_error() { return hushring::api::lastError; }

const char* hushring_version() { return HUSHRING_VERSION; }
