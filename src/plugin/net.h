// The net plugin's calls, in one form for every ABI version. None throws, and each writes all of its outputs.
#pragma once

#include "base/nccl_abi.h"
#include "nccl/device_mode.h"

namespace hushring::plugin {
class NetContext;
}

namespace hushring::plugin::net {

using nccl::Result;

struct DeviceFacts {
  const char* name;
  const char* pciPath;
  int megabits;
  int pointerSupport;
  uint64_t guid;
  int port;
  float latency;
};

// `context` is null for the versions that have none.
Result init(int abi, void** context, uint64_t commId, nccl::Logger logger);
Result finalize(void* context);
Result devices(int* count);
Result describe(int device, DeviceFacts* facts);

// Unlike the rest, these throw.
NetContext& contextOf(void* context);
// False, with one warning for the process, if the copy helper cannot map the memory.
bool attachOrWarn(const nccl::Gpu& gpu, const void* data, size_t bytes, bool onDevice, nccl::Hold& attachment);

Result listen(void* context, int device, void* handle, void** listener);
Result connect(void* context, int device, void* handle, void** connection);
Result accept(void* listener, void** connection);
Result closeListener(void* listener);
Result closeConnection(void* connection);

Result registerRegion(void* connection, void* data, size_t bytes, int pointerType, void** region);
Result deregisterRegion(void* connection, void* region);

// Sizes are signed because the old versions' are.
Result send(void* connection, void* data, int64_t bytes, int tag, void* region, void** request);
Result receive(void* connection, int count, void* data, int64_t capacity, int tag, void* region, void** request);
Result flush(void* connection, int count, void** data, int* sizes, void** regions, void** request);
Result test(void* request, int* done, int* bytes);

}  // namespace hushring::plugin::net
