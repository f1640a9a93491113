// The launching thread blocks behind its own collective.
#include "gpu/escort/hazards/kernels.h"
#include "gpu/escort/hazards/scenario.h"

namespace hazards {
namespace {

void streamSync(Rank& r) {
  r.startAllreduce();
  r.syncAndExpectSum();
}

void deviceSync(Rank& r) {
  r.startAllreduce();
  OK(cudaDeviceSynchronize());
  r.copyAndExpectSum();
}

void pageableCopy(Rank& r) {
  r.startAllreduce();
  r.copyAndExpectSum();
}

void defaultStream(Rank& r) {
  r.stream = nullptr;
  pageableCopy(r);
}

void freeMemory(Rank& r) {
  int* const spare = allocateBuffer();
  r.startAllreduce();
  OK(cudaFree(spare));
  r.syncAndExpectSum();
}

void firstLaunch(Rank& r) {
  r.startAllreduce();
  launchKernelThatIsNotLoaded(r.stream);
  r.syncAndExpectSum();
}

void queuedLaunches(Rank& r) {
  r.startAllreduce();
  for (int i = 0; i < 1200; ++i) launchKernel(r.stream);  // a queue holds 1024
  r.syncAndExpectSum();
}

void dependentKernel(Rank& r) {
  r.startAllreduce();
  launchKernel(r.stream);
  r.syncAndExpectSum();
}

void backToBack(Rank& r) {
  r.startAllreduce();
  for (int i = 0; i < 8; ++i) {
    launchKernel(r.stream);
    r.allreduce(r.world, r.out, i % 4 == 1 ? r.otherStream : r.stream);
  }
  r.copyAndExpectSum();
}

void undisturbed(Rank& r) {
  r.warmUp([&] { r.allreduce(); });
  for (int burst = 0; burst < 6; ++burst) {
    for (int i = 0; i <= burst; ++i) r.allreduce();
    r.syncAndExpectSum();
  }
}

// With a small work FIFO, NCCL launches this group as several kernels.
void largeGroup(Rank& r) {
  r.start(1, [&] {
    constexpr size_t kPart = kCount / 128;
    OK(ncclGroupStart());
    for (size_t i = 0; i < kCount; i += kPart) {
      OK(ncclAllReduce(r.in + i, r.out + i, kPart, ncclInt, ncclSum, r.world, r.stream));
    }
    OK(ncclGroupEnd());
  });
  r.copyAndExpectSum();
}

void graphReplay(Rank& r) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  r.warmUp([&] { r.allreduce(); });
  OK(cudaStreamBeginCapture(r.stream, cudaStreamCaptureModeGlobal));
  r.allreduce(r.world, r.otherOut, r.stream);
  launchKernel(r.stream);
  r.allreduce();
  OK(cudaStreamEndCapture(r.stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph));
  r.start(1, [&] { OK(cudaGraphLaunch(executable, r.stream)); });
  r.copyAndExpectSum();
  r.start(0, [&] {
    for (int i = 0; i < 2; ++i) OK(cudaGraphLaunch(executable, r.stream));
    r.allreduce();  // behind a graph, NCCL posts its proxy operations from a host function
  });
  r.copyAndExpectSum();
  r.expect(r.otherOut, r.stream, 0, r.ranks);
  OK(cudaGraphExecDestroy(executable));
  OK(cudaGraphDestroy(graph));
}

void broadcastLateRoot(Rank& r) {
  r.start(0, [&] { r.broadcast(); });
  r.copyAndExpectInputOf(0);
}

void sharedSplit(Rank& r) {
  r.world = r.split();
  pageableCopy(r);
}

}  // namespace

Scenarios blockingScenarios() {
  return {
      {"undisturbed", undisturbed},
      {"stream_sync", streamSync},
      {"device_sync", deviceSync},
      {"pageable_copy", pageableCopy},
      {"default_stream", defaultStream},
      {"free", freeMemory},
      {"first_launch", firstLaunch, {"CUDA_MODULE_LOADING=LAZY"}},
      {"queued_launches", queuedLaunches},
      {"back_to_back", backToBack},
      {"graph", graphReplay},
      {"broadcast_late_root", broadcastLateRoot},
      {"one_queue_undisturbed", undisturbed, {kOneQueue}},
      {"one_queue_dependent_kernel", dependentKernel, {kOneQueue}},
      {"one_queue_back_to_back", backToBack, {kOneQueue}},
      {"one_queue_large_group", largeGroup, {kOneQueue, "NCCL_WORK_FIFO_BYTES=16384"}},
      {"one_queue_graph", graphReplay, {kOneQueue}},
      {"shared_split", sharedSplit, {"NCCL_COMM_SPLIT_SHARE_RESOURCES=1"}},
      {"two_ranks_a_node", pageableCopy, {}, 2, 2},
      {"single_node", pageableCopy, {}, 1, 2},
  };
}

}  // namespace hazards
