// Logging. Until a front installs a sink, warnings go to standard error and the rest nowhere.
#pragma once

#include "base/text.h"

namespace hushring {

enum class LogLevel { kWarning, kInfo };

using LogSink = void (*)(LogLevel level, const char* message) noexcept;
void setLogSink(LogSink sink) noexcept;

void logMessage(LogLevel level, const char* message) noexcept;

// A warning that also goes to standard error, for a failure after which the process may hang: NCCL's logger is off by
// default, and buffers.
void logFatal(const char* message) noexcept;

template <class... Parts>
void logParts(LogLevel level, const Parts&... parts) noexcept {
  try {
    logMessage(level, concat(parts...).c_str());
  } catch (...) {
    logMessage(level, "out of memory for a log message");
  }
}

template <class... Parts>
void logWarning(const Parts&... parts) noexcept {
  logParts(LogLevel::kWarning, parts...);
}

template <class... Parts>
void logInfo(const Parts&... parts) noexcept {
  logParts(LogLevel::kInfo, parts...);
}

}  // namespace hushring
