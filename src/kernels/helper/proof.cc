#include "kernels/helper/proof.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

#include "kernels/helper/shareable_memory.h"
#include "kernels/helper/stand_in.h"

namespace hushring::helper {
namespace {

constexpr uint32_t kFirstWord = 0x68757368;

bool isSet(uint32_t& flag) { return std::atomic_ref(flag).load(std::memory_order_acquire) != 0; }
void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

// Releases its stand-ins and waits for them, whichever step failed.
struct Stage {
  Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage() {
    for (const int i : {0, 1}) std::atomic_ref(flags[i].released).store(1);
    cudaStreamSynchronize(stream.get());
  }

  // A kernel may wait long for its turn on a busy GPU, but the stream tells if it has failed.
  void awaitStart(StandInFlags& standIn) const {
    for (; !isSet(standIn.started); nap()) {
      const cudaError_t status = cudaStreamQuery(stream.get());
      if (status != cudaErrorNotReady) return checkCuda(status, "running the stand-in for NCCL's kernel");
    }
  }

  const PinnedMemory<StandInFlags> flags = allocatePinned<StandInFlags>(2);
  const CudaStream stream = makeUrgentStream();
};

void proveOn(CopyHelper& helper, StandInWords* words, std::chrono::milliseconds timeout) {
  const CopyHelper::Attachment attachment = helper.attach(words, sizeof *words);
  const uint64_t there = helper.reach(words, sizeof *words).value_or(CopyHelper::Reach{}).address;
  const Stage stage;
  StandInFlags& flags = stage.flags[0];
  checkCuda(cudaMemsetAsync(words, 0, sizeof *words, stage.stream.get()), "clearing the stand-in's words");
  launchStandIn(stage.stream.get(), flags, words, timeout);
  if (isSet(flags.timedOut)) throw Error(Error::kSystem, "a launch waits for its kernel, as under a debugger");
  stage.awaitStart(flags);

  auto* const shared = reinterpret_cast<StandInWords*>(helper.process().shared().data());
  StandInWords &asked = shared[0], &heard = shared[1];
  std::iota(std::begin(asked.question), std::end(asked.question), kFirstWord);
  const Copy ask{Copy::kWriteInOrder, there, 0, sizeof asked.question};
  const Copy hear{Copy::kRead, there, sizeof asked, sizeof heard};
  helper.copy({&ask, 1});
  for (heard = {}; heard.answer == 0; nap()) {
    helper.copy({&hear, 1});
    if (!std::ranges::equal(heard.question, asked.question))
      throw Error(Error::kSystem, "its strided copies are wrong");
    if (isSet(flags.timedOut)) throw Error(Error::kSystem, "it does not reach a kernel while that spins");
  }
  if (heard.answer != StandInWords::kInOrder) throw Error(Error::kSystem, "a kernel sees its copies out of order");
}

}  // namespace

void prove(CopyHelper& helper, std::chrono::milliseconds timeout) {
  try {
    proveOn(helper, allocateOnDevice<StandInWords>(1).get(), timeout);
    if (!ShareableMemory::isSupported()) return;
    const ShareableMemory memory(sizeof(StandInWords));
    proveOn(helper, reinterpret_cast<StandInWords*>(memory.data()), timeout);
  } catch (const Error& error) {
    throw Error(error.kind(), "the copy helper failed its proof: ", error.what());
  }
}

bool branchesOverlap(std::chrono::milliseconds timeout) {
  const CudaStream branch = makeUrgentStream();
  const CudaEvent event = makeEvent();
  std::unique_ptr<CUgraphExec_st, CudaRelease<cudaGraphExecDestroy>> replay;
  const Stage stage;
  cudaStream_t trunk = stage.stream.get();

  cudaGraph_t captured = nullptr;
  checkCuda(cudaStreamBeginCapture(trunk, cudaStreamCaptureModeRelaxed), "beginning a capture");
  try {
    order(trunk, branch.get(), event.get());
    launchStandIn(branch.get(), stage.flags[0], nullptr, timeout);
    launchStandIn(trunk, stage.flags[1], nullptr, timeout);
    order(branch.get(), trunk, event.get());
  } catch (const Error&) {
    cudaStreamEndCapture(trunk, &captured);
    throw;
  }
  checkCuda(cudaStreamEndCapture(trunk, &captured), "ending a capture");
  const std::unique_ptr<CUgraph_st, CudaRelease<cudaGraphDestroy>> graph(captured);
  cudaGraphExec_t executable = nullptr;
  checkCuda(cudaGraphInstantiate(&executable, captured, 0), "instantiating a graph");
  replay.reset(executable);
  checkCuda(cudaGraphLaunch(executable, trunk), "launching a graph");
  for (const int i : {0, 1}) stage.awaitStart(stage.flags[i]);
  return !isSet(stage.flags[0].timedOut) && !isSet(stage.flags[1].timedOut);
}

}  // namespace hushring::helper
