// verbs MOCK: what a 512 KiB message costs on the device engine over verbs, as exact counts in JSON. It runs on
// softgpu, with the tests' mock of libibverbs, whose file is the argument.
#include <dlfcn.h>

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

constexpr size_t kBytes = 512 << 10;
constexpr int kRounds = 3, kMostCalls = 200;

class Rig {
 public:
  explicit Rig(testing::MockVerbs& mock) : mock_(mock) {
    const NetPlugin::Listener listener = plugin_.listen();
    ends_ = plugin_.join(listener.handle, listener, {memory_.get(), 2 * kBytes});
  }

  // Only calls that move the message on are counted. The receiver makes none between its post and the data's arrival,
  // unless the sender cannot go on without one, which is then a round trip.
  Json transfer() {
    const uint64_t host = mock_.hostBytes, device = mock_.deviceBytes;
    void *send = nullptr, *receive = nullptr;
    uint64_t receiving = instructionsIn([&] { receive = plugin_.post(ends_[1], {memory_.get() + kBytes, kBytes}); });
    uint64_t sending = instructionsIn([&] { send = plugin_.post(ends_[0], {memory_.get(), kBytes}); });
    unsigned roundTrips = 0;
    while (!advance(send, sending)) {
      if (++roundTrips > kMaxRoundTrips) throw Error(Error::kInternal, "the send does not end");
      plugin_.finished(receive);
    }
    bool done = false;
    receiving += instructionsIn([&] { done = plugin_.finished(receive); });
    if (!done && !advance(receive, receiving)) throw Error(Error::kInternal, "the receive does not end");
    return {{"payload_bytes", 2 * kBytes},
            {"host_bytes", mock_.hostBytes - host},
            {"device_bytes", mock_.deviceBytes - device},
            {"sender_instructions", sending},
            {"receiver_instructions", receiving},
            {"round_trips", roundTrips}};
  }

 private:
  static constexpr unsigned kMaxRoundTrips = 3;

  // Tests the request until it is done, or nothing has happened for a long time. The pauses let a worker take each job
  // before the copy helper would.
  bool advance(void* request, uint64_t& instructions) {
    for (int call = 0; call < kMostCalls; ++call) {
      std::this_thread::sleep_for(100ms);
      const uint64_t messages = mock_.messages;
      bool done = false;
      const uint64_t spent = instructionsIn([&] { done = plugin_.finished(request); });
      if (done || mock_.messages != messages) instructions += spent;
      if (done) return true;
    }
    return false;
  }

  testing::MockVerbs& mock_;
  NetPlugin plugin_{"lo", true};
  const DeviceMemory<uint8_t> memory_ = allocateOnDevice<uint8_t>(2 * kBytes);
  std::array<NetPlugin::Connection, 2> ends_;
};

Json measure(const std::string& library) {
  useThrowAwayKey();
  setenv("HUSHRING_TRANSPORT", ("verbs:" + library).c_str(), 1);
  void* const loaded = dlopen(library.c_str(), RTLD_NOW);
  if (!loaded) throw Error(Error::kUsage, dlerror());
  auto& mock = *static_cast<testing::MockVerbs*>(dlsym(loaded, "mockVerbs"));
  mock.aroundDataPath = leaveOutInstructions;
  Rig rig(mock);
  rig.transfer();  // which prepares the keys
  Json rounds;
  for (int round = 0; round < kRounds; ++round) rounds.push_back(rig.transfer());
  return rounds;
}

}  // namespace
}  // namespace hushring::perf

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("name the mock of libibverbs");
  std::cout << hushring::perf::measure(argv[1]) << std::endl;
  std::exit(0);
} catch (const std::exception& error) {
  std::cerr << "verbs: " << error.what() << '\n';
  return 1;
}
