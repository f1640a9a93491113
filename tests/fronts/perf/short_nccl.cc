// Real NCCL, but its allreduce leaves the last three elements out.
#include <nccl.h>

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return pncclAllReduce(input, output, count - 3, type, op, comm, stream);
}
