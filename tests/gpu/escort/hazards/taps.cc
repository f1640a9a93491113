#include "gpu/escort/hazards/taps.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "gpu/escort/hazards/rank.h"

namespace hazards {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint64_t kKernelLaunchEvent = 0x800;
constexpr size_t kStartEventEntry = 2, kStopEventEntry = 3, kIsendEntry = 10;

thread_local std::map<Moment, std::function<void()>> actions;
thread_local bool launching = false;
std::atomic<std::chrono::milliseconds> sendDelay;

void reach(Moment moment) {
  if (const auto entry = actions.extract(moment)) entry.mapped()();
}

int (*realStartEvent)(void*, void**, const uint64_t*);
int startEvent(void* context, void** handle, const uint64_t* type) {
  const int result = realStartEvent(context, handle, type);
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
  wrap(library, "ncclProfiler_v5", kStartEventEntry, startEvent, realStartEvent);
  wrap(library, "ncclProfiler_v5", kStopEventEntry, stopEvent, realStopEvent);
  wrap(library, "ncclNetPlugin_v11", kIsendEntry, isend<11>, realIsend<11>);
  wrap(library, "ncclNetPlugin_v12", kIsendEntry, isend<12>, realIsend<12>);
  OK(dlclose(library));  // the plugin must stay mapped by itself
}

void onceAt(Moment moment, std::function<void()> action) { actions[moment] = std::move(action); }

void holdBackSends(std::chrono::milliseconds delay) { sendDelay = delay; }

}  // namespace hazards
