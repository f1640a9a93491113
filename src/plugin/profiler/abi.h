// The part of NCCL's profiler interface that the hook uses. Versions 5 and 6 differ only in their kinds of event.
#pragma once

#include <sys/types.h>

#include <cstddef>

#include "base/nccl_abi.h"

namespace hushring::plugin::profiler {

// An event's type is also its bit in the mask.
enum EventType : uint64_t {
  kGroup = 1 << 0,
  kColl = 1 << 1,
  kP2p = 1 << 2,
  kProxyOp = 1 << 3,
  kProxyStep = 1 << 4,
  kProxyControl = 1 << 5,
  kKernelChannel = 1 << 6,
  kNetPlugin = 1 << 7,
  kGroupApi = 1 << 8,
  kCollApi = 1 << 9,
  kP2pApi = 1 << 10,
  kKernelLaunch = 1 << 11,
  kCopyEngineEvents = 7 << 12,
};
inline constexpr int kProxySleeps = 15;  // a state of kProxyControl

struct Descriptor {
  uint64_t type;
  void* parent;
  int rank;
  union {
    struct {
      const char* function;
      size_t count;
      const char* dataType;
    } api;         // of kCollApi and kP2pApi
    void* stream;  // of kKernelLaunch
    pid_t origin;  // of kProxyOp
    struct {
      uint64_t others[10];
      void* group;
    } coll;
    struct {
      uint64_t others[5];
      void* group;
    } p2p;
  };
};
static_assert(offsetof(Descriptor, stream) == 24 && sizeof(Descriptor) == 112);

struct Table {
  const char* name;
  nccl::Result (*init)(void** context, uint64_t commId, int* mask, const char* name, int nodes, int ranks, int rank,
                       nccl::Logger logger);
  nccl::Result (*startEvent)(void* context, void** handle, Descriptor* event);
  nccl::Result (*stopEvent)(void* handle);
  nccl::Result (*recordEventState)(void* handle, int state, void* arguments);
  nccl::Result (*finalize)(void* context);
};
// Version 4's table has this in the place of `init`.
using InitV4 = nccl::Result (*)(void** context, int* mask, const char* name, uint64_t commId, int nodes, int ranks,
                                int rank, nccl::Logger logger);

}  // namespace hushring::plugin::profiler
