// verbs MOCK: what a 512 KiB message costs on the device engine over verbs, as exact counts in JSON. It runs on
// softgpu, with the tests' mock of libibverbs, whose file is the argument.
#include <dlfcn.h>

#include <deque>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "harness/native/mock_verbs.h"
#include "kernels/cuda_handles.h"
#include "probes/instruction_counter.h"
#include "probes/net_plugin.h"

namespace hushring::perf {
namespace {

using namespace std::chrono_literals;
using Json = nlohmann::ordered_json;

constexpr size_t kBytes = 512 << 10, kDepth = NetPlugin::kDepth;

// Every call is counted, and none is a mere poll: before each, the GPU finishes all that it has been given.
class Rig {
 public:
  explicit Rig(testing::MockVerbs& mock) : mock_(mock) {
    const NetPlugin::Listener listener = plugin_.listen();
    ends_ = plugin_.join(listener.handle, listener, {memory_.get(), 2 * kDepth * kBytes});
  }

  // For each of so many messages that are in flight together. The receiver makes no call between its posts and the
  // data's arrival, unless the sender cannot go on without one, which is then a round trip.
  Json transfer(size_t messages) {
    const uint64_t host = mock_.hostBytes, device = mock_.deviceBytes;
    std::array<uint64_t, 2> instructions{};
    std::array<std::deque<void*>, 2> requests;
    for (const End end : {kReceiver, kSender}) {
      for (size_t i = 0; i < messages; ++i) {
        void*& request = requests[end].emplace_back();
        const Bytes buffer(&memory_[(end * kDepth + i) * kBytes], kBytes);
        instructions[end] += instructionsIn([&] { request = plugin_.post(ends_[end], buffer); });
        if (!request) throw Error(Error::kInternal, "the plugin takes no further request");
        if (end == kSender) awaitGpu();
      }
    }
    const auto finish = [&](End end, unsigned calls) {
      while (!requests[end].empty() && calls > 0) {
        bool done = false;
        instructions[end] += instructionsIn([&] { done = plugin_.finished(requests[end].front()); });
        done ? requests[end].pop_front() : (--calls, awaitGpu());
      }
      return requests[end].empty();
    };
    unsigned roundTrips = 0;
    for (; !finish(kSender, kMostCalls); finish(kReceiver, 1)) {
      if (++roundTrips > kMostCalls) throw Error(Error::kInternal, "the sends do not end");
    }
    if (!finish(kReceiver, kMostCalls)) throw Error(Error::kInternal, "the receives do not end");
    return {{"payload_bytes", 2 * kBytes},
            {"host_bytes", (mock_.hostBytes - host) / messages},
            {"device_bytes", (mock_.deviceBytes - device) / messages},
            {"sender_instructions", instructions[kSender] / messages},
            {"receiver_instructions", instructions[kReceiver] / messages},
            {"round_trips", roundTrips}};
  }

 private:
  enum End { kSender, kReceiver };
  static constexpr unsigned kMostCalls = 8;

  // The pauses let the sweeper launch its worker, which leaves once it has no job.
  static void awaitGpu() {
    for (int look = 0; look < 2; ++look) {
      std::this_thread::sleep_for(50ms);
      checkCuda(cudaDeviceSynchronize(), "waiting for the worker");
    }
  }

  testing::MockVerbs& mock_;
  NetPlugin plugin_{"lo", true};
  const DeviceMemory<uint8_t> memory_ = allocateOnDevice<uint8_t>(2 * kDepth * kBytes);
  std::array<NetPlugin::Connection, 2> ends_;
};

Json measure(const std::string& library) {
  useThrowAwayKey();
  setenv("HUSHRING_TRANSPORT", ("verbs:" + library).c_str(), 1);
  void* const loaded = dlopen(library.c_str(), RTLD_NOW);
  if (!loaded) throw Error(Error::kUsage, dlerror());
  auto& mock = *static_cast<testing::MockVerbs*>(dlsym(loaded, "mockVerbs"));
  mock.aroundDataPath = leaveOutInstructions;
  leaveOutModuleOf(reinterpret_cast<void*>(mock.configure));
  leaveOutModuleOf(reinterpret_cast<void*>(measure));
  Rig rig(mock);
  rig.transfer(1);  // which prepares the keys
  return {{"alone", rig.transfer(1)}, {"stream", rig.transfer(kDepth)}};
}

}  // namespace
}  // namespace hushring::perf

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("name the mock of libibverbs");
  std::cout << hushring::perf::measure(argv[1]) << '\n';
  std::exit(0);
} catch (const std::exception& error) {
  std::cerr << "verbs: " << error.what() << '\n';
  return 1;
}
