#include "base/log.h"

#include <atomic>
#include <cstdio>

#include "base/write_signals.h"

namespace hushring {
namespace {

std::atomic<LogSink> installedSink;
std::atomic<bool> usesStandardError = true;

void print(const char* level, const char* message) noexcept {
  const WriteSignalsDropped dropped;
  std::fprintf(stderr, "hushring: %s: %s\n", level, message);
}

}  // namespace

void setLogSink(LogSink sink) noexcept {
  installedSink = sink;
  usesStandardError = !sink;
}

void copyLogTo(LogSink sink) noexcept { installedSink = sink; }

void logMessage(LogLevel level, const char* message) noexcept {
  if (level == LogLevel::kWarning && usesStandardError) print("warning", message);
  if (const LogSink sink = installedSink) sink(level, message);
}

void logFatal(const char* message) noexcept {
  if (usesStandardError) print("error", message);
  if (const LogSink sink = installedSink) sink(LogLevel::kWarning, message);
}

}  // namespace hushring
