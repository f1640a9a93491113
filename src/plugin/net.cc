#include "plugin/net.h"

#include <climits>
#include <mutex>

#include "base/log.h"
#include "base/stats.h"
#include "plugin/boundary.h"
#include "plugin/net_context.h"
#include "plugin/profiler/site.h"

namespace hushring::plugin::net {
namespace {

constexpr int64_t kMaxBytes = INT_MAX;  // test() reports sizes as int

constexpr const char* kWhyDevicePointers =
    "; NCCL does that if its topology file says gdr=\"1\", or if a rank of this node in another network namespace has "
    "the "
    "device engine: set HUSHRING_ENGINE=host on the whole node";

// A peer on NCCL's Socket or IB network reads the start of a handle as its own address, counts and pointers. Zeros
// there make it fail with an error, where other bytes can make it hang or crash.
struct NcclHandle {
  std::array<uint8_t, nccl::kHandleBytes - sizeof(Handle::Encoded)> zeros{};
  Handle::Encoded ours;
};

// What NCCL knows as an mhandle.
struct Registration {
  Region region;
  nccl::Hold attachment, escort;  // for device memory
  bool everPolled = false;
};

std::atomic<NetContext*> sharedContext;
std::atomic<int> openConnections;

// Without a launcher, only NCCL's profiler hook tells a rank, which it does before the first connection.
void summarise(bool evenIfUnplaced) {
  if (Process::get().release()) printSummary(evenIfUnplaced);
}

void* handOver(std::unique_ptr<Connection> connection) {
  if (connection && ++openConnections == 1) summarise(true);
  return connection.release();
}

// A GPU trusts a line of LL128 once it sees the flag at its end, and nothing keeps a line in host memory whole.
[[noreturn]] void refuseLl128(Channel& channel) {
  const Error refusal(Error::kUsage,
                      "NCCL is about to use LL128 in host memory, where it can corrupt data; take LL128 out of "
                      "NCCL_PROTO on every rank, or give every rank the device engine");
  if (!channel.inherited()) channel.abort(refusal);
  throw Error(refusal);
}

void* post(void* connection, void* data, int64_t bytes, int tag, void* region) {
  static const Region kUnregistered;
  if (bytes < 0 || bytes > kMaxBytes) {
    throw Error(Error::kUsage, "a message of ", bytes, " bytes is outside the limits of 0 and ", kMaxBytes);
  }
  const auto& open = objectAt<Connection>(connection);
  if (open.hostLl128.is(region)) refuseLl128(*open.channel);
  return open.channel->post(region ? static_cast<Registration*>(region)->region : kUnregistered, data, bytes, tag);
}

}  // namespace

bool attachOrWarn(const nccl::Gpu& gpu, const void* data, size_t bytes, bool onDevice, nccl::Hold& attachment) {
  try {
    attachment = nccl::attachMemory(gpu, data, bytes, onDevice);
    return true;
  } catch (const Error& error) {
    if (error.kind() == Error::kSystem) throw;  // the helper is lost
    if (static std::atomic<bool> warned; !warned.exchange(true)) {
      logWarning("refusing a buffer that the copy helper cannot map: ", error.what(),
                 ". If it is the program's, NCCL goes through its own instead");
    }
    return false;
  }
}

NetContext& contextOf(void* context) { return objectAt<NetContext>(context ? context : sharedContext.load()); }

Result init(int abi, void** context, uint64_t commId, nccl::Logger logger) {
  logThrough(logger);
  if (context) *context = nullptr;
  // Even out of memory this succeeds, and every later call fails: NCCL answers a failure here by sending in clear.
  guarded([&] {
    Process& process = Process::start(abi);
    if (const auto& release = process.release()) logInfo("NCCL ", *release, " calls with ABI v", abi);
    if (context) {
      *context = new NetContext(process, commId);
      static std::once_flag once;
      if (process.hasDeviceEngine()) std::call_once(once, profiler::takeProfilersPlace);
      return summarise(false);
    }
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (!sharedContext || sharedContext.load()->inherited()) sharedContext = new NetContext(process, 0);
    summarise(false);
  });
  return Result::kSuccess;
}

Result finalize(void* context) {
  auto* netContext = static_cast<NetContext*>(context);
  if (netContext && !netContext->inherited() && !netContext->outlivesFinalize()) delete netContext;
  writeStatsFile();
  return Result::kSuccess;
}

Result devices(int* count) {
  *count = 1;
  guarded([&] { *count = static_cast<int>(Process::get().devices().size()); });
  return Result::kSuccess;
}

Result describe(int device, DeviceFacts* facts) {
  *facts = {"hushring-none", nullptr, kAssumedMegabits, nccl::kHostPointer};
  const Result result = guarded([&] {
    const Process& process = Process::get();
    if (device < 0 || static_cast<size_t>(device) >= process.devices().size()) {
      throw Error(Error::kUsage, "there is no network device ", device);
    }
    const Device& found = process.devices()[device];
    *facts = {
        found.name.c_str(),
        found.pciPath.empty() ? nullptr : found.pciPath.c_str(),
        static_cast<int>(found.megabits),
        nccl::kHostPointer | (process.hasDeviceEngine() && !nccl::NodeEngine::anyIsHost() ? nccl::kDevicePointer : 0),
        found.guid,
        found.port,
        found.latency};
  });
  return device == 0 ? Result::kSuccess : result;  // device 0 never fails, for the same reason as init
}

Result listen(void* context, int device, void* handle, void** listener) {
  *listener = nullptr;
  return guarded([&] {
    NcclHandle& published = objectAt<NcclHandle>(handle) = {};
    *listener = &contextOf(context).listen(device, published.ours);
  });
}

Result connect(void* context, int device, void* handle, void** connection) {
  *connection = nullptr;
  return guarded([&] {
    const auto& peer = objectAt<NcclHandle>(handle);
    *connection = handOver(contextOf(context).connect(device, peer.ours));
  });
}

Result accept(void* listener, void** connection) {
  *connection = nullptr;
  return guarded([&] {
    auto& listening = objectAt<NetContext::Listening>(listener);
    *connection = handOver(listening.owner.accept(listening));
  });
}

Result closeListener(void* listener) {
  auto* listening = static_cast<NetContext::Listening*>(listener);
  return guarded([&] {
    if (listening) listening->owner.close(*listening);
  });
}

Result closeConnection(void* connection) {
  auto* closing = static_cast<Connection*>(connection);  // null after a failed connect or accept
  if (!closing || closing->channel->inherited()) return Result::kSuccess;
  delete closing;
  if (--openConnections == 0) writeStatsFile();  // the old versions have no finalize
  return Result::kSuccess;
}

Result registerRegion(void* connection, void* data, size_t bytes, int pointerType, void** region) {
  *region = nullptr;
  bool refused = false;
  const Result result = guarded([&] {
    auto& open = objectAt<Connection>(connection);
    const bool onDevice = pointerType == nccl::kDevicePointer && open.gpu;
    if (!onDevice && pointerType != nccl::kHostPointer) {
      throw Error(Error::kUsage, "memory of type ", pointerType, " was registered, which this engine does not take",
                  pointerType == nccl::kDevicePointer ? kWhyDevicePointers : "");
    }
    auto registration = std::make_unique<Registration>(Registration{{.onDevice = onDevice}});
    if (onDevice) {
      refused = !attachOrWarn(*open.gpu, data, bytes, true, registration->attachment);
      if (refused) return;
      registration->escort = nccl::escortKernels(*open.gpu, open.commId, open.interface, open.rate);
    }
    *region = registration.release();
    if (Process::get().release()) open.hostLl128.noteRegistered(*region, data, bytes, onDevice);
  });
  return refused ? Result::kInvalidUsage : result;
}

Result deregisterRegion(void* connection, void* region) {
  return guarded([&] {
    const std::unique_ptr<Registration> ending(static_cast<Registration*>(region));
    if (!connection || !ending) return;
    auto& open = objectAt<Connection>(connection);
    open.hostLl128.noteDeregistered(region);
    open.channel->withdraw(ending->region);
  });
}

Result send(void* connection, void* data, int64_t bytes, int tag, void* region, void** request) {
  *request = nullptr;
  return guarded([&] { *request = post(connection, data, bytes, tag, region); });
}

// On entry *request may offer to let the receive complete early. We decline, since that would hide a forgery. But
// the offer shows that NCCL's kernel polls the buffer.
Result receive(void* connection, int count, void* data, int64_t capacity, int tag, void* region, void** request) {
  const bool marked = std::exchange(*request, nullptr) == reinterpret_cast<void*>(1);
  return guarded([&] {
    if (count != 1) throw Error(Error::kUsage, "a grouped receive of ", count, " buffers is over the limit of 1");
    if (auto* const registration = static_cast<Registration*>(region); registration && registration->attachment) {
      registration->everPolled |= marked;
      registration->region.polled = registration->everPolled || !objectAt<Connection>(connection).marksPolledReceives;
    }
    *request = post(connection, data, std::min(capacity, kMaxBytes), tag, region);
  });
}

// A receive is done only once its data is visible to the GPU.
Result flush(void*, int, void**, int*, void**, void** request) {
  *request = nullptr;
  return Result::kSuccess;
}

Result test(void* request, int* done, int* bytes) {
  *done = 0;
  return guarded([&] {
    auto& pending = objectAt<Channel::Request>(request);
    const std::optional<uint64_t> size = pending.channel->test(pending);
    if (size && bytes) *bytes = static_cast<int>(*size);
    *done = size.has_value();
  });
}

}  // namespace hushring::plugin::net
