#include "gpu/escort/hazards/taps.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "gpu/escort/hazards/rank.h"
#include "harness/native/mock_verbs.h"

namespace hazards {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint64_t kKernelLaunchEvent = 0x800;
constexpr size_t kStartEventEntry = 2, kStopEventEntry = 3, kIsendEntry = 10, kIrecvEntry = 11;

thread_local std::map<Moment, std::function<void()>> actions;
thread_local bool launching = false;
std::atomic<std::chrono::milliseconds> sendDelay;
std::atomic<bool> flipping, hooked;
std::atomic<const void*> firstReceiveBuffer;

int (*realStartEvent)(void*, void**, const uint64_t*);
int startEvent(void* context, void** handle, const uint64_t* type) {
  const int result = realStartEvent(context, handle, type);
  hooked = true;
  launching = *type == kKernelLaunchEvent;
  if (launching) reach(Moment::kBeforeLaunch);
  return result;
}

int (*realStopEvent)(void*);
int stopEvent(void* handle) {
  if (std::exchange(launching, false)) reach(Moment::kAfterLaunch);
  return realStopEvent(handle);
}

template <int kAbi>
int (*realIsend)(void*, void*, size_t, int, void*, void*, void**);

template <int kAbi>
int isend(void* comm, void* data, size_t size, int tag, void* memory, void* profile, void** request) {
  thread_local std::optional<Clock::time_point> due;
  if (!due) due = Clock::now() + sendDelay.load();
  if (Clock::now() < *due) {
    usleep(1000);
    *request = nullptr;
    return 0;
  }
  const int result = realIsend<kAbi>(comm, data, size, tag, memory, profile, request);
  if (*request) due.reset();
  return result;
}

template <int kAbi>
int (*realIrecv)(void*, int, void**, size_t*, int*, void**, void**, void**);

template <int kAbi>
int irecv(void* comm, int count, void** data, size_t* sizes, int* tags, void** memory, void** profile, void** request) {
  const void* none = nullptr;
  firstReceiveBuffer.compare_exchange_strong(none, *data);
  return realIrecv<kAbi>(comm, count, data, sizes, tags, memory, profile, request);
}

template <class Function>
void wrap(void* library, const char* table, size_t index, Function* wrapper, Function*& real) {
  auto* const entries = static_cast<Function**>(dlsym(library, table));
  CHECK(entries);
  const uintptr_t page = getpagesize();
  const uintptr_t start = reinterpret_cast<uintptr_t>(entries + index) / page * page;
  OK(mprotect(reinterpret_cast<void*>(start), page, PROT_READ | PROT_WRITE));
  real = std::exchange(entries[index], wrapper);
}

}  // namespace

void installTaps() {
  const char* plugin = std::getenv("NCCL_NET_PLUGIN");
  if (!plugin || std::string_view(plugin) != "hushring") return;
  void* const library = dlopen("libnccl-net-hushring.so", RTLD_NOW | RTLD_LOCAL);
  CHECK(library);
  for (const char* table : {"ncclProfiler_v5", "ncclProfiler_v6"}) {  // which share these two functions
    wrap(library, table, kStartEventEntry, startEvent, realStartEvent);
    wrap(library, table, kStopEventEntry, stopEvent, realStopEvent);
  }
  wrap(library, "ncclNetPlugin_v11", kIrecvEntry, irecv<11>, realIrecv<11>);
  wrap(library, "ncclNetPlugin_v12", kIrecvEntry, irecv<12>, realIrecv<12>);
  wrap(library, "ncclNetPlugin_v11", kIsendEntry, isend<11>, realIsend<11>);
  wrap(library, "ncclNetPlugin_v12", kIsendEntry, isend<12>, realIsend<12>);
  OK(dlclose(library));  // the plugin must stay mapped by itself
}

void onceAt(Moment moment, std::function<void()> action) { actions[moment] = std::move(action); }

bool hasHook() { return hooked; }

void reach(Moment moment) {
  if (const auto entry = actions.extract(moment)) entry.mapped()();
}

void holdBackSends(std::chrono::milliseconds delay) { sendDelay = delay; }

void flipBitsOnTheWire() {
  flipping = true;
  // The mock of libibverbs uses no socket.
  const std::string_view transport = std::getenv("HUSHRING_TRANSPORT") ? std::getenv("HUSHRING_TRANSPORT") : "";
  if (!transport.starts_with("verbs:")) return;
  void* const library = dlopen(&transport[transport.find(':') + 1], RTLD_NOW | RTLD_NOLOAD);
  static_cast<hushring::testing::MockVerbs*>(dlsym(library, "mockVerbs"))->meddler = [](std::vector<uint8_t>& message) {
    if (message.size() >= 4096) message[2000] ^= 4;
  };
}

const void* takeFirstReceiveBuffer() { return firstReceiveBuffer.exchange(nullptr); }

}  // namespace hazards

// The plugin calls this in the place of the C library's.
extern "C" ssize_t send(int socket, const void* data, size_t bytes, int flags) {
  static const auto real = reinterpret_cast<decltype(&send)>(dlsym(RTLD_NEXT, "send"));
  if (hazards::flipping && bytes >= 4096) static_cast<uint8_t*>(const_cast<void*>(data))[2000] ^= 4;
  return real(socket, data, bytes, flags);
}
