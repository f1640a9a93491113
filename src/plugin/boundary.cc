#include "plugin/boundary.h"

#include <atomic>
#include <chrono>

#include "base/error.h"
#include "base/log.h"

namespace hushring::plugin {
namespace {

std::atomic<nccl::Logger> ncclLogger;

void forward(LogLevel level, const char* message) noexcept {
  const bool warning = level == LogLevel::kWarning;
  ncclLogger.load()(warning ? nccl::LogLevel::kWarn : nccl::LogLevel::kInfo,
                    warning ? nccl::kSubsystemAll : nccl::kSubsystemInit | nccl::kSubsystemNet, "hushring", 0,
                    "NET/hushring: %s", message);
}

void discard(nccl::LogLevel, unsigned long, const char*, int, const char*, ...) {}

nccl::Result resultFor(Error::Kind kind) {
  switch (kind) {
    case Error::kUsage:
      return nccl::Result::kInvalidUsage;
    case Error::kSystem:
      return nccl::Result::kSystemError;
    case Error::kRemote:
    case Error::kAuthentication:
      return nccl::Result::kRemoteError;
    case Error::kCuda:
      return nccl::Result::kCudaError;
    case Error::kInternal:
      break;
  }
  return nccl::Result::kInternalError;
}

}  // namespace

void logThrough(nccl::Logger logger) noexcept {
  if (!logger) return;
  ncclLogger = logger;
  copyLogTo(forward);
}

nccl::Logger currentLogger() noexcept { return ncclLogger ? ncclLogger.load() : discard; }

nccl::Result reportCurrentError() noexcept {
  try {
    const Error error = currentError();
    // Some releases keep calling a failed connection in a tight loop.
    thread_local size_t lastHash = 0;
    thread_local std::chrono::steady_clock::time_point lastTime;
    const size_t hash = std::hash<std::string_view>()(error.what());
    const auto now = std::chrono::steady_clock::now();
    if (hash != lastHash || now - lastTime > std::chrono::seconds(1)) logFatal(error.what());
    lastHash = hash;
    lastTime = now;
    return resultFor(error.kind());
  } catch (...) {
    return nccl::Result::kSystemError;
  }
}

}  // namespace hushring::plugin
