// The CollNet tables that NCCL looks for, ABI 6 to 12. Each only reorders arguments for collnet.h.
#include "nccl/variables.h"
#include "plugin/collnet/collnet.h"
#include "plugin/properties.h"

namespace hushring::plugin {
namespace {

template <int kVersion>
constexpr nccl::CollNetTable<kVersion> makeTable() {
  nccl::CollNetTable<kVersion> table{
      .name = nccl::kNetworkName,
      .devices = collnet::devices,
      .getProperties = getProperties<kVersion>,
      .connect = [](auto... arguments) { return collnet::connect(kVersion, arguments...); },
      .reduceSupport = collnet::reduceSupport,
      .regMr = [](void* group, void* data, auto bytes, int type,
                  void** region) { return collnet::registerRegion(group, data, bytes, type, region); },
      .deregMr = collnet::deregisterRegion,
      .iallreduce = [](void* group, void* input, void* output, auto count,
                       auto... rest) { return collnet::allreduce(group, input, output, nccl::widen(count), rest...); },
      .iflush = collnet::flush,
      .test = collnet::test,
      .closeColl = collnet::closeGroup,
      .closeListen = collnet::closeListener,
      .finalize = &net::finalize,
  };
  if constexpr (kVersion >= 11) {
    table.init = [](void** context, uint64_t id, nccl::Logger log) {
      return collnet::init(kVersion, context, id, log);
    };
    table.listen = [](auto... arguments) { return collnet::listen(kVersion, arguments...); };
  } else {
    table.init = [](nccl::Logger log) { return collnet::init(kVersion, nullptr, 0, log); };
    table.listen = [](int device, void* handle, void** listener) {
      return collnet::listen(kVersion, nullptr, device, handle, listener);
    };
  }
  return table;
}

}  // namespace
}  // namespace hushring::plugin

#pragma GCC visibility push(default)
extern "C" {
constinit auto ncclCollNetPlugin_v6 = hushring::plugin::makeTable<6>();
constinit auto ncclCollNetPlugin_v7 = hushring::plugin::makeTable<7>();
constinit auto ncclCollNetPlugin_v8 = hushring::plugin::makeTable<8>();
constinit auto ncclCollNetPlugin_v9 = hushring::plugin::makeTable<9>();
constinit auto ncclCollNetPlugin_v10 = hushring::plugin::makeTable<10>();
constinit auto ncclCollNetPlugin_v11 = hushring::plugin::makeTable<11>();
constinit auto ncclCollNetPlugin_v12 = hushring::plugin::makeTable<12>();
}
#pragma GCC visibility pop
