// Logging. By default warnings and errors go to standard error and the rest is dropped. A caller can install a sink.
#pragma once

#include "base/text.h"

namespace hushring {

enum class LogLevel { kWarning, kInfo };

using LogSink = void (*)(LogLevel level, const char* message) noexcept;
// The sink takes every message, in place of standard error.
void setLogSink(LogSink sink) noexcept;
// Sends every message to the sink, and warnings and errors to standard error too, as NCCL's log is off by default.
void copyLogTo(LogSink sink) noexcept;

void logMessage(LogLevel level, const char* message) noexcept;

// Logs a failure that ends the work. A sink receives it at the warning level.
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
