// Device buffers. All ranks share GPU 0. SCALE=N in the environment makes the large buffers N times larger.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"
#include "harness/native/mock_verbs.h"

namespace hushring::test {
namespace {

void cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

const Memory kDeviceMemory = {
    [](size_t bytes) {
      void* memory = nullptr;
      cuda(cudaMalloc(&memory, bytes));
      return std::shared_ptr<uint8_t>(static_cast<uint8_t*>(memory), cudaFree);
    },
    [](void* to, const void* from, size_t bytes) { cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault)); }};

uint64_t scaled(uint64_t size) {
  const char* const scale = std::getenv("SCALE");
  return size * (scale ? std::stoul(scale) : 1);
}

// Holds a stream up until it is opened.
class Gate {
 public:
  explicit Gate(cudaStream_t stream) : stream_(stream) {
    const auto hold = [](void* open) {
      while (!*static_cast<std::atomic<bool>*>(open)) sleepFor(0.001);
    };
    cuda(cudaLaunchHostFunc(stream, hold, &open_));
  }
  ~Gate() {
    open();
    cudaStreamSynchronize(stream_);
  }

  void open() { open_ = true; }

 private:
  cudaStream_t stream_;
  std::atomic<bool> open_ = false;
};

class Pairs : public ::testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(On, Pairs, ::testing::Values("aa", "ab"), [](const auto& each) { return each.param; });

// A lane's messages change between kinds of memory, and with them the pool that a receive posts.
TEST(Staging, OnTheGpuServesOnlyDeviceBuffers) {
  std::vector<std::string> transports = {"plugin:" STRICT_PLUGIN};
  if (BUILT_WITH_VERBS) transports.emplace_back("verbs:" MOCK_VERBS);
  for (const std::string& transport : transports) {
    Job job("ab");
    job.withGpu().set("HUSHRING_API_TRANSPORT", transport).set("STRICT_PLUGIN_GPU", "dmabuf");
    job.inProcesses([&](Comm& comm) {
      constexpr size_t kBytes = 40'001;
      const int peer = 1 - comm.rank();
      const auto exchange = [&](size_t bytes, const Memory& memory) {
        const Buffer ours(pattern(bytes, comm.rank()), memory), theirs(Data(kBytes), memory);
        Request sent = comm.isend(ours.data(), bytes, peer);
        EXPECT_EQ(comm.recv(theirs.data(), kBytes, peer), bytes);
        sent.wait();
        Data expected = pattern(bytes, peer);
        expected.resize(kBytes);
        EXPECT_TRUE(theirs.read() == expected);
      };
      for (int round = 0; round < 8; ++round) exchange(8, kDeviceMemory);  // a plugin's sockets connect at first use
      for (int round = 0; round < 2; ++round) {
        exchange(kBytes, kHostMemory);
        exchange(kBytes, kDeviceMemory);
        exchange(8, kDeviceMemory);
      }
      EXPECT_EQ(counter("staged_bytes_device"), 4 * kBytes);
      if (!transport.starts_with("verbs")) return;
      const auto& mock = *static_cast<hushring::testing::MockVerbs*>(dlsym(dlopen(MOCK_VERBS, RTLD_NOW), "mockVerbs"));
      EXPECT_EQ(mock.dmaBufRegions + mock.peerMemoryRegions, 2);  // the pool, with each NIC
      EXPECT_TRUE(mock.holdsOnlyWhatWasCarried());
    });
  }
}

TEST(Device, MasksAsTheHostDoes) {
  const Aggregator aggregator;
  for (const std::string& servers : {std::string(), aggregator.address()}) {
    Job job("ab");
    job.withGpu().set("HUSHRING_ALLREDUCE", "hear").set("HUSHRING_AGGREGATOR", servers);
    job.set("HUSHRING_REKEY_BYTES", "32K").inProcesses([](Comm& comm) {
      // Rank 1 uses the device only for the last, so that masks of one engine cancel those of the other.
      for (const hushring_type type : {HUSHRING_FLOAT32, HUSHRING_BFLOAT16, HUSHRING_INT32}) {
        const bool last = type == HUSHRING_INT32;
        const Memory* memory = comm.rank() == 0 || last ? &kDeviceMemory : &kHostMemory;
        EXPECT_EQ(run(comm, {.count = scaled(17'001), .type = type, .inPlace = last, .memory = memory}), "");
      }
      EXPECT_EQ(counter("masked_bytes"), scaled(17'001) * (4 + 2 + 4));
    });
  }
}

TEST_P(Pairs, MessagesGoBetweenAnyTwoKindsOfMemory) {
  Job(GetParam()).withGpu().inProcesses([](Comm& comm) {
    const int peer = 1 - comm.rank();
    const auto exchange = [&](size_t bytes, const Memory& from, const Memory& into) {
      // At odd addresses, in both directions at once.
      const Buffer ours(pattern(bytes + 1, comm.rank()), from), theirs(Data(bytes + 4), into);
      Request sent = comm.isend(ours.data() + 1, bytes, peer);
      EXPECT_EQ(comm.recv(theirs.data() + 1, bytes + 3, peer), bytes);
      Data expected = pattern(bytes + 1, peer);
      expected[0] = 0;
      expected.resize(bytes + 4);
      EXPECT_TRUE(theirs.read() == expected) << bytes << " bytes";
    };
    uint64_t total = 0;
    for (const uint64_t bytes : {0UL, 1UL, 40'001UL, scaled(1'200'003)}) {
      exchange(bytes, kDeviceMemory, kDeviceMemory);
      total += bytes;
    }
    const uint64_t sealed = comm.nodes() > 1 ? total : 0;
    EXPECT_EQ(counter("sealed_bytes_device"), sealed);
    EXPECT_EQ(counter("opened_bytes_device"), sealed);
    EXPECT_EQ(counter("shared_memory_bytes"), total - sealed);
    EXPECT_EQ(counter("sealed_bytes_host") + counter("opened_bytes_host"), 0);
    EXPECT_GT(counter("sweeper_launches"), 0);
    exchange(scaled(140'000), kHostMemory, kDeviceMemory);
    exchange(scaled(140'000), kDeviceMemory, kHostMemory);
  });
}

TEST_P(Pairs, TaggedMessagesReachTheGpuInAnyOrder) {
  Job(GetParam()).withGpu().inProcesses([](Comm& comm) {
    constexpr size_t kBytes = 40'001;
    for (const uint64_t step : {0, 1}) {
      const uint64_t tag = comm.rank() == 0 ? step : 1 - step;
      const Buffer buffer(comm.rank() == 0 ? pattern(kBytes, tag) : Data(kBytes), kDeviceMemory);
      if (comm.rank() == 0) {
        comm.isendTagged(buffer.data(), kBytes, 1, tag).wait();
      } else {
        comm.irecvTagged(buffer.data(), kBytes, HUSHRING_ANY_PEER, tag).wait();
      }
      EXPECT_TRUE(buffer.read() == pattern(kBytes, tag));
    }
  });
}

TEST_P(Pairs, OperationsWaitForTheirStream) {
  Job(GetParam()).withGpu().inProcesses([](Comm& comm) {
    constexpr size_t kBytes = 4096;
    const int peer = 1 - comm.rank();
    const Buffer sum(Data(kBytes), kDeviceMemory), sent(Data(kBytes), kDeviceMemory), got(Data(kBytes), kDeviceMemory);
    Request reduction = comm.allreduceInit(sum.data(), sum.data(), kBytes, HUSHRING_UINT8, HUSHRING_SUM);
    cudaStream_t own = nullptr;
    cuda(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
    cuda(cudaDeviceSynchronize());
    int value = 0;
    for (cudaStream_t stream : {own, cudaStream_t(), own}) {
      value += 10;
      Request sending, receiving;
      Gate gate(stream);
      for (const Buffer* each : {&sum, &sent, &got}) {
        cuda(cudaMemsetAsync(each->data(), value + comm.rank(), kBytes, stream));
      }
      reduction.start(stream);
      sending = comm.isend(sent.data(), kBytes, peer, 0, stream);
      receiving = comm.irecv(got.data(), kBytes, peer, 0, stream);
      sleepFor(comm.rank() == 0 ? 0.05 : 0.2);
      EXPECT_FALSE(reduction.test() || sending.test() || receiving.test());
      gate.open();
      for (Request* each : {&reduction, &sending, &receiving}) each->wait();
      EXPECT_EQ(sum.read(), Data(kBytes, 2 * value + 1));
      EXPECT_EQ(got.read(), Data(kBytes, value + peer));
    }
    cuda(cudaStreamDestroy(own));
  });
}

TEST_P(Pairs, AnAbortInMidTransferLeavesTheGpuUsable) {
  Job(GetParam()).withGpu().inProcesses([](Applicant& self) {
    Comm comm(self.config);
    const Buffer buffer(Data(scaled(4 << 20)), kDeviceMemory);
    comm.barrier();
    const auto forEver = [&] {
      for (;;) {
        Request request = comm.iallreduce(buffer.data(), buffer.data(), buffer.size(), HUSHRING_UINT8, HUSHRING_SUM);
        sleepFor(0.05);
        if (self.rank == 0) comm.abort();
        request.wait();
      }
    };
    EXPECT_FAILURE(forEver(), self.rank == 0 ? HUSHRING_ERROR_USAGE : HUSHRING_ERROR_PEER, "aborted");
    cuda(cudaDeviceSynchronize());
    Comm next(self.config);
    EXPECT_EQ(run(next, {.count = 1000, .memory = &kDeviceMemory}), "");
  });
}

TEST(Device, KernelsReduceAndSealForEveryAlgorithm) {
  Job("aabb").withGpu().inProcesses([](Comm& comm) {
    Case what{.count = 3001, .type = HUSHRING_FLOAT32, .memory = &kDeviceMemory};
    for (const char* algorithm : kAlgorithms) {
      comm.setAlgorithm(algorithm);
      what.inPlace = (++what.seed + comm.rank()) % 3 == 0;
      EXPECT_EQ(run(comm, what), "") << algorithm;
    }
    comm.setAlgorithm("ml-ring");
    what.count = scaled(5 * kPieceBytes / 4);
    const uint64_t before = counter("sealed_bytes_device");
    EXPECT_EQ(run(comm, what), "");
    EXPECT_EQ(counter("sealed_bytes_device") - before, what.count * sizeof(float) / 2);
    EXPECT_EQ(counter("sealed_bytes_host") + counter("opened_bytes_host"), 0);
  });
}

TEST(Device, RanksOnTheHostAndOnTheGpuMix) {
  Job("aabb").withGpu().inProcesses([](Applicant& self) {
    if (self.rank == 3) self.config.device = -1;
    Comm comm(self.config);
    std::mt19937_64 random(1);
    for (int i = 0; i < 40; ++i) {
      Case what = randomCase(random, comm, scaled(8000));
      if (self.rank == 0 || (self.rank < 3 && (i >> self.rank & 1))) what.memory = &kDeviceMemory;
      EXPECT_EQ(run(comm, what), "");
    }
  });
}

TEST(Device, ThreadsShareAGpuForEveryTypeAndOperation) {
  Job("aab").withGpu().inThreads([](Comm& comm) {
    for (int t = HUSHRING_INT8; t <= HUSHRING_BFLOAT16; ++t) {
      Case what{.count = 67, .type = static_cast<hushring_type>(t), .memory = &kDeviceMemory};
      for (int op = HUSHRING_SUM; op <= (isFloat(what.type) ? HUSHRING_AVG : HUSHRING_XOR); ++op) {
        what.op = static_cast<hushring_op>(op);
        EXPECT_EQ(run(comm, what), "");
      }
    }
  });
}

TEST(Device, AveragesNeitherOverflowNorUnderflow) {
  Job("aab").withGpu().inThreads(
      [](Comm& comm) { EXPECT_EQ(averageExtremes(comm, comm.rank() == 1 ? kHostMemory : kDeviceMemory), ""); });
}

TEST_P(Pairs, SmallSendsNeedNoReceiver) {
  Job(GetParam()).withGpu().inThreads([](Comm& comm) {
    constexpr size_t kMessages = 20, kBytes = 9;
    const int peer = 1 - comm.rank();
    const Buffer ours(pattern(kMessages * kBytes, comm.rank()), kDeviceMemory),
        theirs(Data(ours.size()), kDeviceMemory);
    for (size_t at = 0; at < ours.size(); at += kBytes) comm.send(ours.data() + at, kBytes, peer);
    for (size_t at = 0; at < ours.size(); at += kBytes) comm.recv(theirs.data() + at, kBytes, peer);
    EXPECT_EQ(theirs.read(), pattern(ours.size(), peer));
  });
}

TEST(Device, AnEmptyBlockMayPointPastItsBuffer) {
  Job("ab").withGpu().inThreads([](Comm& comm) {
    const uint64_t counts[] = {512, 0};
    const Buffer buffer(Data(512, comm.rank() + 1), kDeviceMemory);
    uint8_t* const block = buffer.data() + 512 * comm.rank();
    comm.reduceScatterv(buffer.data(), block, counts, HUSHRING_UINT8, HUSHRING_SUM);
    comm.allgatherv(block, buffer.data(), counts, HUSHRING_UINT8);
    EXPECT_EQ(buffer.read(), Data(512, 3));
  });
}

TEST(Device, MisuseIsNamed) {
  Job("a").withGpu().inThreads([](Applicant& self) {
    Comm comm(self.config);
    const Buffer device(Data(4), kDeviceMemory), host(Data(4));
    EXPECT_FAILURE(comm.allreduce(device.data(), host.data(), 4, HUSHRING_UINT8, HUSHRING_SUM), HUSHRING_ERROR_USAGE,
                   "both be on the host");

    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cuda(cudaStreamCreate(&stream));
    cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_FAILURE(comm.send(device.data(), 4, 0, 0, stream), HUSHRING_ERROR_USAGE, "CUDA graph");
    cuda(cudaStreamEndCapture(stream, &graph));

    self.config.device = -1;
    EXPECT_FAILURE(Comm(self.config).send(device.data(), 4, 0), HUSHRING_ERROR_USAGE, "on GPU 0", "device -1");
    self.config.device = 99;
    EXPECT_FAILURE(Comm{self.config}, HUSHRING_ERROR_CUDA);
    EXPECT_EQ(run(comm, {.count = 10, .memory = &kDeviceMemory}), "");
  });
}

}  // namespace
}  // namespace hushring::test
