#include "base/log.h"

#include <atomic>
#include <cstdio>

namespace hushring {
namespace {

std::atomic<LogSink> installedSink;

}  // namespace

void setLogSink(LogSink sink) noexcept { installedSink = sink; }

void logMessage(LogLevel level, const char* message) noexcept {
  if (const LogSink sink = installedSink) return sink(level, message);
  if (level == LogLevel::kWarning) std::fprintf(stderr, "hushring: warning: %s\n", message);
}

void logFatal(const char* message) noexcept {
  std::fprintf(stderr, "hushring: error: %s\n", message);
  if (const LogSink sink = installedSink) sink(LogLevel::kWarning, message);
}

}  // namespace hushring
