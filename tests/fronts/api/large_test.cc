// `make test-large`. It needs 6 GiB of memory.
#include <sys/mman.h>

#include <algorithm>

#include "fronts/api/job.h"

namespace hushring::test {
namespace {

constexpr uint64_t kBytes = uint64_t{5} << 30, kWords = kBytes / 8;

// The sender writes only these words, and the rest of its pages stay the kernel's one page of zeros.
constexpr uint64_t kStride = 10'007;

void sendFiveGibibytes(Comm& comm) {
  auto* const words =
      static_cast<uint64_t*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_NE(words, MAP_FAILED);
  const auto transfer = [&](uint64_t bytes) {
    return comm.rank() == 0 ? comm.isend(words, bytes, 1).wait() : comm.recv(words, bytes, 0);
  };
  if (comm.rank() == 0) {
    madvise(words, kBytes, MADV_NOHUGEPAGE);
    for (uint64_t i = 0; i < kWords; i += kStride) words[i] = ~i;
  } else {
    std::fill_n(words, kWords, 1);
  }
  transfer(64 << 20);

  const uint64_t peak = processStatus("VmHWM"), mapped = processStatus("VmSize");
  EXPECT_EQ(transfer(kBytes), kBytes);
  std::printf("rank %d: peak resident memory went from %lu to %lu KiB\n", comm.rank(), peak, processStatus("VmHWM"));
  EXPECT_LE(processStatus("VmHWM"), peak + 4096);
  EXPECT_LE(processStatus("VmSize"), mapped + 1024);

  uint64_t wrong = 0;
  for (uint64_t i = 0; i < kWords; ++i) wrong += words[i] != (i % kStride == 0 ? ~i : 0);
  EXPECT_EQ(wrong, 0);
  munmap(words, kBytes);
}

TEST(FiveGibibytes, CrossTheNetworkInTheSameMemory) { Job("ab").inProcesses(sendFiveGibibytes); }
TEST(FiveGibibytes, CrossANodeInTheSameMemory) { Job("aa").inProcesses(sendFiveGibibytes); }

}  // namespace
}  // namespace hushring::test
