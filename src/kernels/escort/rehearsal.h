// Tries out, on this very GPU and driver, what the escort assumes and CUDA does not promise.
#pragma once

#include <chrono>

#include "kernels/escort/cuda_calls.h"

namespace hushring::escort {

// Escorts a stand-in for NCCL's kernel, and throws, naming the step, unless
//  - launches return while their kernels run,
//  - the worker finishes a job beside the stand-in, although that would fill the GPU,
//  - the pending end signal, a host function, holds up no other stream's hardware queue, and
//  - the worker leaves when the stand-in has ended.
// No step waits longer than `stepTimeout`, and no kernel outlives the call. The engine's device must be current, its
// first staging slot unused, and no sweeper running.
void rehearse(DeviceEngine& engine, CudaCalls& cuda, std::chrono::milliseconds stepTimeout);

}  // namespace hushring::escort
