// NVTX ranges, in the domain "hushring". They cost a branch unless a profiler is attached.
#pragma once

#include <cstdint>

namespace hushring {

// A range that may overlap others and end on another thread, as the stages of a pipeline do.
class TraceRange {
 public:
  TraceRange() = default;
  explicit TraceRange(const char* name) { start(name); }
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange() { end(); }

  // Ends the previous range first.
  void start(const char* name) noexcept;
  void end() noexcept;

 private:
  uint64_t id_ = 0;
  bool open_ = false;
};

}  // namespace hushring
