// The copy helper as a process: what it inherits, who sees it, what ends it, and its proof.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>

#include "base/children.h"
#include "gpu/escort/helper_program.h"
#include "gpu/kernels/rig.h"
#include "kernels/helper/proof.h"
#include "kernels/helper/shareable_memory.h"
#include "kernels/helper/stand_in.h"

namespace {
thread_local std::function<void(const int* ends)> afterSocketPair;  // for the next call only
}

extern "C" int socketpair(int domain, int type, int protocol, int* ends) noexcept {
  const auto result = static_cast<int>(syscall(SYS_socketpair, domain, type, protocol, ends));
  if (const auto hook = std::exchange(afterSocketPair, nullptr)) hook(ends);
  return result;
}

namespace hushring::helper {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::errorOf;
using testing::eventually;
using ::testing::HasSubstr;
using ::testing::Not;

std::string contentsOf(pid_t process, const char* file) {
  std::ostringstream contents;
  contents << std::ifstream(concat("/proc/", process, '/', file)).rdbuf();
  return contents.str();
}

bool hasEnded(pid_t process) {
  const std::string status = contentsOf(process, "status");
  return status.empty() || status.find("State:\tZ") != std::string::npos;
}

struct Started : CopyHelper {
  explicit Started(std::chrono::milliseconds timeout = 1min) : CopyHelper(helperProgram(), timeout) {
    process().awaitStart();
  }
  pid_t id() { return process().id(); }
};

TEST(Helper, PassesItsProof) {
  Started helper;
  prove(helper, 1min);
}

TEST(Helper, AnswersWhileAKernelSpinsAndAFreeWaitsForIt) {
  Started helper;
  const auto flags = allocatePinned<StandInFlags>(1);
  const auto words = allocateOnDevice<StandInWords>(1);
  auto spare = allocateOnDevice<uint8_t>(1);
  const auto attachment = helper.attach(words.get(), sizeof(StandInWords));
  const uint64_t there = helper.reach(words.get(), sizeof(StandInWords)).value_or(CopyHelper::Reach{}).address;
  const CudaStream stream = makeUrgentStream();
  checkCuda(cudaMemsetAsync(words.get(), 0, sizeof(StandInWords), stream.get()), "clearing");
  launchStandIn(stream.get(), flags[0], words.get(), 15s);
  ASSERT_TRUE(eventually([&] { return std::atomic_ref(flags[0].started) != 0; }));
  const auto freeing = std::async(std::launch::async, [&] { spare.reset(); });
  EXPECT_EQ(freeing.wait_for(100ms), std::future_status::timeout);

  auto* const shared = reinterpret_cast<StandInWords*>(helper.process().shared().data());
  std::ranges::fill(shared->question, 5);
  constexpr size_t kAsked = sizeof shared->question;
  const Copy copies[] = {{Copy::kWriteInOrder, there, 0, kAsked}, {Copy::kRead, there + kAsked, kAsked, 4}};
  EXPECT_TRUE(eventually([&] { return helper.copy(copies), shared->answer != 0 || flags[0].timedOut; }));
  EXPECT_EQ(flags[0].timedOut, 0);
  std::atomic_ref(flags[0].released) = 1;
}

TEST(Helper, ThatIsTooLateForTheKernelFailsItsProof) {
  Started helper;
  EXPECT_THAT(errorOf([&] { prove(helper, 0ms); }), HasSubstr("the copy helper failed its proof"));
}

// The script gives the helper faulty_driver.cc in place of the driver.
TEST(Helper, WhoseStridedCopiesFailFailsItsProof) {
  const fs::path driver = fs::path(helperProgram()).parent_path() / "../tests/lib/libfaulty_driver.so";
  if (!fs::exists(driver)) GTEST_SKIP() << "the bundle has no faulty driver";
  const fs::path script = concat(::testing::TempDir(), "faulty-helper-", getpid());
  for (const auto& [fault, error] : {std::pair("one_row", "strided copies are wrong"), {"reordered", "out of order"}}) {
    std::ofstream(script) << "#!/bin/sh\nFAULT=" << fault << " exec " << fs::path(helperProgram()) << " $1 " << driver;
    fs::permissions(script, fs::perms::owner_all);
    CopyHelper helper(script, 1min);
    helper.process().awaitStart();
    EXPECT_THAT(errorOf([&] { prove(helper, 1min); }), HasSubstr(error));
  }
  fs::remove(script);
}

TEST(Helper, ThatCannotStartSaysWhy) {
  const auto startOf = [](const std::string& program) {
    return errorOf([&] { CopyHelper(program, 1min).process().awaitStart(); });
  };
  EXPECT_THAT(startOf("/nonexistent"), HasSubstr("No such file"));
  EXPECT_THAT(startOf("/bin/true"), HasSubstr("the copy helper has ended"));
  const std::array<uint8_t, 16> noGpu{1};
  EXPECT_THAT(errorOf([&] { HelperProcess(helperProgram(), noGpu, 1min).awaitStart(); }),
              HasSubstr("cannot see the GPU"));
}

TEST(Helper, InheritsNoKeyVariableDescriptorOrPreload) {
  for (const char* name : {"HUSHRING_KEY", "HUSHRING_KEY_FILE", "KEPT_FOR_THE_TEST"}) setenv(name, "x", 1);
  const Descriptor inheritable(socket(AF_INET, SOCK_STREAM, 0));
  const Descriptor high(fcntl(inheritable.get(), F_DUPFD, 500));
  Started helper;
  EXPECT_THAT(contentsOf(helper.id(), "environ"),
              AllOf(HasSubstr("KEPT_FOR_THE_TEST"), Not(HasSubstr("HUSHRING_")), Not(HasSubstr("LD_PRELOAD"))));
  std::set<fs::path> ours;
  for (const int number : {0, 1, 2, inheritable.get()}) ours.insert(fs::read_symlink(concat("/proc/self/fd/", number)));
  ours.erase("/dev/null");
  for (const auto& theirs : fs::directory_iterator(concat("/proc/", helper.id(), "/fd"))) {
    std::error_code closed;
    EXPECT_FALSE(ours.contains(fs::read_symlink(theirs, closed))) << theirs;
  }
}

TEST(Helper, KeepsPlaintextOutOfCoreDumps) {
  Started helper;
  for (const pid_t process : {helper.id(), getpid()}) {
    const std::string maps = contentsOf(process, "smaps");
    const size_t flags = maps.find("VmFlags:", maps.find("memfd:hushring-helper"));
    EXPECT_THAT(maps.substr(flags, maps.find('\n', flags) - flags), HasSubstr(" dd"));
  }
}

// A subreaper gets orphans back, as the first process of a container does.
TEST(Helper, IsInvisibleToWaitAndSendsNoSignal) {
  static std::atomic<int> signals;
  const auto before = std::signal(SIGCHLD, [](int) { ++signals; });
  const auto expectNoChild = [] {
    EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1);
    EXPECT_EQ(errno, ECHILD);
  };
  for (const int reaper : {1, 0}) {
    ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, reaper), 0);
    std::optional<Started> helper(std::in_place);
    const pid_t id = helper->id();
    expectNoChild();
    helper.reset();
    EXPECT_TRUE(eventually([&] { return hasEnded(id); }));
    expectNoChild();
  }
  EXPECT_EQ(signals, 0);
  std::signal(SIGCHLD, before);
}

TEST(Helper, IgnoresASchedulersSignals) {
  Started helper;
  EXPECT_NE(getsid(helper.id()), getsid(0));
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU, SIGTSTP, SIGRTMIN}) {
    ASSERT_EQ(kill(helper.id(), signal), 0);
  }
  prove(helper, 1min);
}

// The grandchild comes of a bare system call, so it keeps the socket. Neither makes a CUDA call.
TEST(Helper, EndsWithItsParentWhateverThatHasForked) {
  cudaDeviceProp properties{};
  checkCuda(cudaGetDeviceProperties(&properties, 0), "cudaGetDeviceProperties");
  for (const int reaper : {0, 1}) {
    std::array<int, 2> pipes{};
    ASSERT_EQ(pipe(pipes.data()), 0);
    const Descriptor reading(pipes[0]), writing(pipes[1]);
    std::array<pid_t, 2> ids{};
    const pid_t parent = fork();
    if (parent == 0) {
      prctl(PR_SET_CHILD_SUBREAPER, reaper);
      HelperProcess helper(helperProgram(), {reinterpret_cast<uint8_t*>(&properties.uuid), 16}, 1min);
      errorOf([&] { helper.awaitStart(); });
      ids = {helper.id(), static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0))};
      if (ids[1] == 0 || write(writing.get(), &ids, sizeof ids) > 0) sleep(100);
      _exit(0);
    }
    ASSERT_EQ(read(reading.get(), &ids, sizeof ids), sizeof ids);
    EXPECT_FALSE(hasEnded(ids[0]));
    kill(parent, SIGKILL);
    waitpid(parent, nullptr, 0);
    EXPECT_TRUE(eventually([&] { return hasEnded(ids[0]); }));
    ASSERT_FALSE(hasEnded(ids[1]));
    kill(ids[1], SIGKILL);
  }
}

TEST(Helper, ThatIsDeadOrFrozenIsAnError) {
  const auto memory = allocateOnDevice<uint8_t>(1);
  for (const auto& [signal, error] : {std::pair(SIGKILL, "has ended"), std::pair(SIGSTOP, "did not answer")}) {
    Started helper(signal == SIGKILL ? 1min : 300ms);
    ASSERT_EQ(kill(helper.id(), signal), 0);
    for (int i = 0; i < 2; ++i) EXPECT_THAT(errorOf([&] { (void)helper.attach(memory.get(), 1); }), HasSubstr(error));
    EXPECT_TRUE(eventually([&] { return hasEnded(helper.id()); }));
  }
}

TEST(Helper, ThatIsDeadIsNoticedThoughItsEndOfTheSocketHasLeaked) {
  if (!Descriptor(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)))) GTEST_SKIP() << "this kernel has no pidfd";
  Descriptor leaked;
  afterSocketPair = [&](const int* ends) { leaked = Descriptor(dup(ends[1])); };
  Started helper(10s);
  ASSERT_TRUE(leaked);
  ASSERT_EQ(kill(helper.id(), SIGKILL), 0);
  EXPECT_THAT(errorOf([&] { helper.process().ask({Order::kCopy}); }), HasSubstr("has ended"));
}

TEST(Helper, HasASocketOfWhichAConcurrentForkInheritsNeitherEnd) {
  guardAgainstForks();
  std::future<int> status;
  afterSocketPair = [&](const int* ends) {
    status = std::async(std::launch::async, [first = ends[0], second = ends[1]] {
      const pid_t child = fork();
      if (child == 0) _exit(fcntl(first, F_GETFD) >= 0 || fcntl(second, F_GETFD) >= 0);
      int outcome = -1;
      waitpid(child, &outcome, 0);
      return outcome;
    });
    std::this_thread::sleep_for(50ms);
  };
  const auto ends = socketPairKeptFromChildren(SOCK_SEQPACKET);
  EXPECT_EQ(status.get(), 0);
}

// Under pages of 64 KiB, small allocations lie inside a page even where the driver aligns them to 4 KiB.
TEST(Helper, MapsABufferThatNcclHasRoundedOutToPages) {
  Started helper;
  std::mt19937_64 random(16);
  std::vector<DeviceMemory<uint8_t>> memories;
  for (int round = 0; round < 24; ++round) {
    const uint64_t bytes = 1 + random() % (round % 3 ? 3000 : 200'000), page = round % 2 ? 4096 : 65'536;
    uint8_t* const buffer = memories.emplace_back(allocateOnDevice<uint8_t>(bytes)).get();
    checkCuda(cudaMemset(buffer, round, bytes), "filling");
    checkCuda(cudaDeviceSynchronize(), "filling");
    const uint64_t before = reinterpret_cast<uint64_t>(buffer) % page;
    const auto attachment = helper.attach(buffer - before, (before + bytes + page - 1) / page * page);
    const auto reach = helper.reach(buffer, bytes);
    if (!reach) FAIL() << round;
    const Copy copy{Copy::kRead, reach->address, 0, bytes};
    helper.copy({&copy, 1});
    EXPECT_EQ(std::ranges::count(helper.process().shared().first(bytes), round), bytes);
    const uint64_t lastOfPage = (reinterpret_cast<uint64_t>(buffer) + bytes - 1) | 4095;
    EXPECT_TRUE(helper.reach(reinterpret_cast<void*>(lastOfPage), 1));
  }
}

TEST(Helper, MapsAnAllocationOnceAndForAsLongAsItIsHeld) {
  Started helper;
  const ShareableMemory memory(1), unshareable(1, CU_MEM_HANDLE_TYPE_NONE);
  auto first = helper.attach(memory.data(), 100), second = helper.attach(memory.data() + 4096, 100);
  EXPECT_EQ(first, second);
  const auto reach = helper.reach(memory.data() + 8, 8);
  if (!reach) FAIL();
  const Copy copy{Copy::kRead, reach->address, 0, 8};
  first.reset();
  helper.copy({&copy, 1});
  second.reset();
  EXPECT_FALSE(helper.reach(memory.data(), 1));
  EXPECT_THAT(errorOf([&] { (void)helper.attach(unshareable.data(), 1); }), HasSubstr("without a shareable handle"));
  EXPECT_THAT(errorOf([&] { (void)helper.attach(memory.data(), 1 << 30); }), HasSubstr("several allocations"));
}

TEST(Helper, MapsMemoryThatHasOnlyAFabricHandle) {
  std::optional<ShareableMemory> memory;
  if (errorOf([&] { memory.emplace(1, kFabricHandleType); }); !memory)
    GTEST_SKIP() << "this machine has no IMEX channel";
  Started helper;
  checkCuda(cudaMemset(memory->data(), 7, 1), "filling");
  checkCuda(cudaDeviceSynchronize(), "filling");
  const auto attachment = helper.attach(memory->data(), 1);
  const Copy copy{Copy::kRead, helper.reach(memory->data(), 1).value_or(CopyHelper::Reach{}).address, 0, 1};
  helper.copy({&copy, 1});
  EXPECT_EQ(helper.process().shared()[0], 7);
}

TEST(Graphs, RunTheirBranchesTogether) { EXPECT_TRUE(branchesOverlap(10s)); }

}  // namespace
}  // namespace hushring::helper
