// Several communicators, and the ways in which they and their processes begin and end.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>

#include "gpu/escort/hazards/scenario.h"

namespace hazards {
namespace {

void oppositeOrders(Rank& r) {
  ncclComm_t second = r.split();
  r.warmUp([&] { r.allreduce(); });
  r.warmUp([&] { r.allreduce(second, r.otherOut, r.otherStream); });
  if (r.rank == 0) r.allreduce();
  if (r.rank == 1) std::this_thread::sleep_for(kLateness);
  r.allreduce(second, r.otherOut, r.otherStream);
  if (r.rank == 1) r.allreduce();
  r.copyAndExpectSum();
  r.expect(r.otherOut, r.otherStream, 0, r.ranks);
}

// Behind a gate all their kernels become ready at once, and the workers go first. Twenty fill softgpu.
void manyAtOnce(Rank& r) {
  struct Member {
    ncclComm_t comm;
    cudaStream_t stream;
    int* out;
  };
  std::array<Member, 20> members{};
  for (Member& member : members) {
    member = {&member == members.data() ? r.world : r.split(), nullptr, allocateBuffer()};
    OK(cudaStreamCreateWithFlags(&member.stream, cudaStreamNonBlocking));
    r.warmUp([&] { r.allreduce(member.comm, r.out, member.stream); });
  }
  std::atomic<bool> open = false;
  cudaEvent_t gate = nullptr;
  OK(cudaEventCreateWithFlags(&gate, cudaEventDisableTiming));
  OK(cudaLaunchHostFunc(r.stream, [](void* flag) { static_cast<std::atomic<bool>*>(flag)->wait(false); }, &open));
  OK(cudaEventRecord(gate, r.stream));
  for (const Member& member : members) {
    OK(cudaStreamWaitEvent(member.stream, gate));
    r.allreduce(member.comm, member.out, member.stream);
  }
  open = true;
  open.notify_one();
  for (const Member& member : members) r.expect(member.out, member.stream, 0, r.ranks);
}

void complete(const Rank& r, ncclResult_t status) {
  for (; status == ncclInProgress; usleep(200)) OK(ncclCommGetAsyncError(r.world, &status));
  OK(status);
}

void nonblocking(Rank& r) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  complete(r, ncclCommInitRankConfig(&r.world, r.ranks, r.newId(), r.rank, &config));
  const auto allreduce = [&] { complete(r, ncclAllReduce(r.in, r.out, kCount, ncclInt, ncclSum, r.world, r.stream)); };
  r.start(1, allreduce);
  r.copyAndExpectSum();

  // Behind a graph, NCCL's launching thread reports neither the API call nor the posting of proxy operations.
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  OK(cudaStreamBeginCapture(r.stream, cudaStreamCaptureModeRelaxed));
  allreduce();
  OK(cudaStreamEndCapture(r.stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph));
  r.start(1, [&] {
    for (int i = 0; i < 2; ++i) OK(cudaGraphLaunch(executable, r.stream));
    allreduce();
  });
  r.copyAndExpectSum();
  OK(cudaGraphExecDestroy(executable));
  OK(cudaGraphDestroy(graph));
  complete(r, ncclCommFinalize(r.world));
  OK(ncclCommDestroy(r.world));
}

// One thread on each node drives both of its GPUs, in the place of two ranks.
void oneThreadTwoGpus(Rank& r) {
  const ncclUniqueId id = r.newId();
  if (r.rank % r.ranksPerNode != 0) return;
  std::array<Rank, 2> gpus = {r, r};
  const auto inOneGroup = [&](const std::function<void(Rank&)>& step) {
    OK(ncclGroupStart());
    for (const int device : {1, 0}) {
      OK(cudaSetDevice(device));
      step(gpus[device]);
    }
    OK(ncclGroupEnd());
  };
  OK(cudaSetDevice(1));
  ++gpus[1].rank;
  gpus[1].allocate();
  inOneGroup([&](Rank& gpu) { OK(ncclCommInitRank(&gpu.world, r.ranks, id, gpu.rank)); });
  for (int round = 0; round < 2; ++round) {
    if (r.rank != 0) std::this_thread::sleep_for(kLateness);
    inOneGroup([](Rank& gpu) { gpu.allreduce(); });
    for (const Rank& gpu : gpus) gpu.copyAndExpectSum();
  }
  for (const Rank& gpu : gpus) r.comms.push_back(gpu.world);
}

void abortWithoutPeer(Rank& r) {
  r.warmUp([&] { r.allreduce(); });
  r.comms.clear();
  if (r.rank == 1) return;  // and exits with its communicator open
  r.allreduce();
  std::this_thread::sleep_for(kLateness);
  OK(ncclCommAbort(r.world));
  OK(cudaDeviceSynchronize());
}

// With its last communicator NCCL drops the profiler, and then looks for it again. 2.28 and 2.29 would also forget the
// network, but for NCCL_NET_PLUGIN_REF_COUNT.
void createAgain(Rank& r) {
  r.warmUp([&] { r.allreduce(); });
  r.tearDown();
  r.createWorld();
  r.startAllreduce();
  r.copyAndExpectSum();
}

// As a data loader does. The child has none of the plugin's threads, and must not wait for them when it exits.
void forkChild(Rank& r) {
  r.startAllreduce();
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) std::exit(0);
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  r.copyAndExpectSum();
}

// How often each of the escort's threads has been given a core.
std::vector<uint64_t> escortWakeups() {
  std::vector<uint64_t> wakeups;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string line;
    std::getline(status, line);
    const auto named = [&](const char* name) { return line.ends_with(name); };
    if (!named("hushring sweep") && !named("hushring watch") && !named("hushring copy")) continue;
    uint64_t& switches = wakeups.emplace_back();
    while (std::getline(status, line)) {
      if (line.find("ctxt_switches:") != std::string::npos) switches += std::stoull(line.substr(line.find(':') + 1));
    }
  }
  return wakeups;
}

// Ends only once they have stopped waking.
void idle(Rank& r) {
  r.warmUp([&] { r.allreduce(); });
  for (std::vector<uint64_t> before, now = escortWakeups(); now != before;
       before = std::exchange(now, escortWakeups())) {
    std::this_thread::sleep_for(2 * kLateness);
  }
  CHECK(escortWakeups().size() == 3);
  r.allreduce();
  r.copyAndExpectSum();
}

}  // namespace

Scenarios communicatorScenarios() {
  return {
      {"two_comms", oppositeOrders},
      {"twenty_comms", manyAtOnce, {"CUDA_DEVICE_MAX_CONNECTIONS=32", "NCCL_BUFFSIZE=262144"}},
      {"nonblocking_comm", nonblocking},
      {"abort", abortWithoutPeer},
      {"create_again", createAgain, {"NCCL_NET_PLUGIN_REF_COUNT=1"}},
      {"fork", forkChild},
      {"idle", idle},
      {"one_thread_two_gpus", oneThreadTwoGpus, {}, 2, 2},
  };
}

}  // namespace hazards
