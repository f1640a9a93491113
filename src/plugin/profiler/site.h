// The site's own profiler plugin. NCCL loads only one, so the hook takes that place and passes the events on.
#pragma once

#include "plugin/profiler/abi.h"

namespace hushring::plugin::profiler {

// From net init, before NCCL looks for its profiler. If NCCL would find another, this names the plugin in
// NCCL_PROFILER_PLUGIN and the other in HUSHRING_PROFILER_PLUGIN. Warns if the hook cannot have the place.
void takeProfilersPlace();

class SiteProfiler {
 public:
  // The library in HUSHRING_PROFILER_PLUGIN, by its newest table up to NCCL's `version`, or null. The first call loads
  // it, for good.
  static const SiteProfiler* get(int version);

  const Table& table() const { return table_; }
  nccl::Result init(void** context, uint64_t commId, int* mask, const char* name, int nodes, int ranks, int rank,
                    nccl::Logger logger) const;
  // The types that its version has.
  int knownTypes() const;
  // Whether NCCL would send it such an event if `mask` were the only mask.
  bool wants(uint64_t type, int mask) const;
  // `event` is changed into the form of its version.
  void start(void* context, void** handle, Descriptor& event) const;

 private:
  SiteProfiler(const Table& table, int version) : table_(table), version_(version) {}

  const Table& table_;
  const int version_;
};

}  // namespace hushring::plugin::profiler
