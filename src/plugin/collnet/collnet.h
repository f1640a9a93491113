// The CollNet plugin's calls, in one form for every ABI version. It shares finalize and the properties with net.h.
//
// When listen or connect fails, NCCL tells only that node, and the nodes then hang or choose different algorithms.
// But it does gather every leader's reduceSupport. So both always succeed, a member that could not join supports
// nothing, and NCCL keeps all allreduces on the net plugin, on every rank alike.
#pragma once

#include "base/nccl_abi.h"

namespace hushring::plugin::collnet {

using nccl::Result;

// Unless CollNet was on at the first init there are no devices, and NCCL forgets the table. Otherwise NCCL would
// compare the ranks' device counts even with CollNet off.
Result init(int abi, void** context, uint64_t commId, nccl::Logger logger);
Result devices(int* count);

Result listen(int abi, void* context, int device, void* handle, void** listener);
Result connect(int abi, void** handles, int members, int rank, void* listener, void** group);
Result closeListener(void* listener);
Result closeGroup(void* group);

Result reduceSupport(int type, int op, int* supported);

Result registerRegion(void* group, void* data, size_t bytes, int pointerType, void** region);
Result deregisterRegion(void* group, void* region);

// The count is signed because the old versions' is.
Result allreduce(void* group, void* input, void* output, int64_t count, int type, int op, void* inputRegion,
                 void* outputRegion, void** request);
Result flush(void* group, void* data, int bytes, void* region, void** request);
Result test(void* request, int* done, int* bytes);

}  // namespace hushring::plugin::collnet
