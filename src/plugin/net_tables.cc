// The tables that NCCL looks for, ABI 6 to 12. Each only reorders arguments for net.h.
#include "nccl/variables.h"
#include "plugin/properties.h"

namespace hushring::plugin {
namespace {

using nccl::Logger;
using nccl::Result;
using nccl::Unused;
using nccl::widen;

template <class Size>
Result isend(void* connection, void* data, Size bytes, int tag, void* region, void** request) {
  return net::send(connection, data, widen(bytes), tag, region, request);
}

template <class Size>
Result irecv(void* connection, int count, void** data, Size* sizes, int* tags, void** regions, void** request) {
  if (count != 1) return net::receive(connection, count, nullptr, 0, 0, nullptr, request);
  return net::receive(connection, 1, data[0], widen(sizes[0]), tags[0], regions ? regions[0] : nullptr, request);
}

// An `auto...` stands for trailing arguments that some versions add and we do not read.
template <int kVersion>
constexpr nccl::NetTable<kVersion> makeTable() {
  nccl::NetTable<kVersion> table{
      .name = nccl::kNetworkName,
      .devices = net::devices,
      .getProperties = getProperties<kVersion>,
      .accept = [](void* listener, void** connection, auto...) { return net::accept(listener, connection); },
      .regMr = [](void* connection, void* data, auto bytes, int type,
                  void** region) { return net::registerRegion(connection, data, bytes, type, region); },
      .deregMr = net::deregisterRegion,
      .iflush = net::flush,
      .test = net::test,
      .closeSend = net::closeConnection,
      .closeRecv = net::closeConnection,
      .closeListen = net::closeListener,
      .finalize = &net::finalize,
  };

  if constexpr (kVersion >= 11) {
    table.init = [](void** context, uint64_t id, Unused, Logger logger, Unused) {
      return net::init(kVersion, context, id, logger);
    };
    table.listen = net::listen;
    table.connect = [](void* context, int device, void* handle, void** connection, Unused) {
      return net::connect(context, device, handle, connection);
    };
  } else {
    table.init = [](Logger logger, auto...) { return net::init(kVersion, nullptr, 0, logger); };
    table.listen = [](int device, void* handle, void** listener) {
      return net::listen(nullptr, device, handle, listener);
    };
    if constexpr (kVersion == 10) {
      table.connect = [](int device, Unused, void* handle, void** connection, Unused) {
        return net::connect(nullptr, device, handle, connection);
      };
    } else {
      table.connect = [](int device, void* handle, void** connection, auto...) {
        return net::connect(nullptr, device, handle, connection);
      };
    }
  }

  if constexpr (kVersion >= 10) {
    table.isend = [](void* connection, void* data, size_t bytes, int tag, void* region, Unused, void** request) {
      return isend(connection, data, bytes, tag, region, request);
    };
    table.irecv = [](void* connection, int count, void** data, size_t* sizes, int* tags, void** regions, Unused,
                     void** request) { return irecv(connection, count, data, sizes, tags, regions, request); };
  } else {
    table.isend = isend;
    table.irecv = irecv;
  }
  return table;
}

}  // namespace
}  // namespace hushring::plugin

// Not const: nothing promises that NCCL only reads them.
#pragma GCC visibility push(default)
extern "C" {
constinit auto ncclNetPlugin_v6 = hushring::plugin::makeTable<6>();
constinit auto ncclNetPlugin_v7 = hushring::plugin::makeTable<7>();
constinit auto ncclNetPlugin_v8 = hushring::plugin::makeTable<8>();
constinit auto ncclNetPlugin_v9 = hushring::plugin::makeTable<9>();
constinit auto ncclNetPlugin_v10 = hushring::plugin::makeTable<10>();
constinit auto ncclNetPlugin_v11 = hushring::plugin::makeTable<11>();
constinit auto ncclNetPlugin_v12 = hushring::plugin::makeTable<12>();
}
#pragma GCC visibility pop
