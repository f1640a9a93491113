// NCCL's profiler tables, which is how the escort hears of each launch and of its network operations. NCCL carries on
// without a profiler that fails, and so can the job, so every entry reports success.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "base/log.h"
#include "base/stats.h"
#include "nccl/escorted_gpu.h"
#include "nccl/node_engine.h"
#include "nccl/variables.h"
#include "plugin/profiler/handles.h"
#include "plugin/profiler/site.h"

namespace hushring::plugin::profiler {
namespace {

using escort::CommState;
using escort::kUnknownLaunch;
using nccl::Result;

// Not kKernelChannel: it adds operations to NCCL's proxy, which an all-to-all can overflow.
constexpr int kOurMask = kCollApi | kP2pApi | kKernelLaunch | kColl | kP2p | kProxyOp | kProxyControl;

// A communicator of a process that has the device engine, whose context is a Note. In any other process the context is
// the site's own, and events are only passed on.
//
// NCCL also names contexts that are not live here: a proxy that splits share keeps its first communicator's after that
// has been finalized, and under PXN one comes from another process. So the Note's `launch` holds the process and a
// serial number.
struct Comm {
  std::atomic<void*> context;     // null unless it is live, and set after the fields below
  std::atomic<CommState*> state;  // null if its GPU has the host engine
  int* mask;                      // NCCL's; null while this is not in use
  int ranks;
  uint32_t serial;
  bool hasSite;
  void* siteContext;
};
constexpr unsigned kSerialBits = 10;  // which leaves the 22 of Linux's largest process id

std::mutex commsMutex;
std::array<Comm, 1 << 16> comms;  // the first stays empty
std::atomic<pid_t> thisProcess;
std::atomic<const SiteProfiler*> site;
int siteMask;                            // the site's profiler may change it at any time
std::atomic<int*> maskInUse{&siteMask};  // NCCL's own, if the site was last given that
NotesByHandle notes;

Comm* liveComm(void* context) {
  const std::optional<Note> note = Note::in(context);
  return note && comms[note->comm].context == context ? &comms[note->comm] : nullptr;
}

void* contextOf(uint16_t index, uint32_t serial) {
  return Note{index, static_cast<uint32_t>(thisProcess) << kSerialBits | serial % (1 << kSerialBits)}.handle();
}

bool isForeign(const Note& context) { return static_cast<pid_t>(context.launch >> kSerialBits) != thisProcess; }

// Coll and P2p events follow their launch on its thread, unless they come from a host function.
struct LastLaunch {
  CommState* state;
  uint32_t number;
  bool inProgress;
};
thread_local constinit LastLaunch lastLaunch{};

// CollNet's operations never report their end, nor do any after an error or an abort. But none is left when their
// thread sleeps or exits. Splits can share that thread.
class ProxyThread {
 public:
  ~ProxyThread() { stopAll(); }

  void serve(CommState& state) {
    const auto known = std::span(served_).first(count_);
    if (count_ < served_.size() && std::ranges::find(known, &state) == known.end()) served_[count_++] = &state;
  }
  void stopAll() {
    for (; count_ > 0; --count_) served_[count_ - 1]->allOperationsStop();
  }

 private:
  std::array<CommState*, 64> served_{};
  size_t count_ = 0;
};
thread_local ProxyThread thisProxy;

int currentSiteMask() { return std::atomic_ref(*maskInUse.load()).load(std::memory_order_relaxed); }

// NCCL has one mask for all communicators.
void joinMasks(int* nccls) {
  const SiteProfiler* const other = site;
  const int joined = kOurMask | (other ? currentSiteMask() & other->knownTypes() : 0);
  if (const std::atomic_ref mask(*nccls); mask.load(std::memory_order_relaxed) != joined) mask = joined;
}

// The type is a name such as ncclBfloat16.
uint64_t bytesOf(const Descriptor& event, int ranks) {
  const char* const digits = event.api.dataType ? std::strpbrk(event.api.dataType, "123456789") : nullptr;
  const std::string_view function = event.api.function ? event.api.function : "";
  const bool countsOneRank = function == "AllGather" || function == "ReduceScatter";
  return event.api.count * (digits ? std::strtoul(digits, nullptr, 10) / 8 : 1) * (countsOneRank ? ranks : 1);
}

// Tells the escort, and returns what must be remembered of the event, if anything.
std::optional<Note> hear(Comm* comm, const Descriptor& event) {
  if (event.type == kProxyControl) return Note{};
  CommState* const state = comm ? comm->state.load() : nullptr;
  if (!state) return std::nullopt;
  switch (event.type) {
    case kCollApi:
    case kP2pApi:
      state->expect(bytesOf(event, comm->ranks));
      return std::nullopt;
    case kKernelLaunch:
      lastLaunch = {state, state->beforeLaunch(static_cast<cudaStream_t>(event.stream)), true};
      return Note{};
    case kColl:
    case kP2p:
      return Note{.launch = lastLaunch.state == state ? lastLaunch.number : kUnknownLaunch};
    case kProxyOp: {
      if (event.origin != thisProcess) return std::nullopt;
      const uint32_t launch = notes.find(event.parent).value_or(Note{.launch = kUnknownLaunch}).launch;
      thisProxy.serve(*state);
      state->operationStarts(launch);
      return Note{static_cast<uint16_t>(comm - comms.data()), launch};
    }
    default:
      return std::nullopt;
  }
}

template <int kVersion>
Result init(void** context, uint64_t commId, int* mask, const char* name, int nodes, int ranks, int rank,
            nccl::Logger logger) noexcept {
  *context = nullptr;
  try {
    noteRank(commId, rank, ranks);
    printSummary(false);
    const SiteProfiler* const other = site = SiteProfiler::get(kVersion);
    thisProcess = getpid();
    const bool escorted = nccl::anyGpuEscorted();
    maskInUse = escorted ? &siteMask : mask;
    if (!escorted) {
      if (other) return other->init(context, commId, mask, name, nodes, ranks, rank, logger);
      *mask = 0;
      return Result::kSuccess;
    }
    std::unique_lock lock(commsMutex);
    const auto comm = std::find_if(comms.begin() + 1, comms.end(), [](const Comm& each) { return !each.mask; });
    *context = contextOf(0, 0);
    if (comm == comms.end()) throw Error(Error::kSystem, "too many are open");
    comm->mask = mask;
    lock.unlock();
    *context = contextOf(comm - comms.begin(), ++comm->serial);
    comm->ranks = ranks;
    comm->siteContext = nullptr;
    comm->hasSite = other && other->init(&comm->siteContext, commId, &siteMask, name, nodes, ranks, rank, logger) ==
                                 Result::kSuccess;
    comm->context = *context;
    joinMasks(mask);
    if (escort::Escort* const escort = nccl::currentEscort()) {
      comm->state = &escort->open(commId, nodes > 1 && !nccl::NodeEngine::isHost(commId));
    }
  } catch (const std::exception& error) {
    logWarning("a communicator's kernels will have no worker, and may be slow: ", error.what());
  }
  return Result::kSuccess;
}

Result startEvent(void* context, void** handle, Descriptor* event) noexcept {
  *handle = nullptr;
  const SiteProfiler* const other = site;
  const std::optional<Note> ours = Note::in(context);
  Comm* const comm = liveComm(context);
  // The escort comes first, so that the site's times of a launch leave out its calls.
  const std::optional<Note> note = ours ? hear(comm, *event) : std::nullopt;
  // Another process's context means nothing here, but NCCL would hand the site one too.
  if (other && (comm ? comm->hasSite : !ours || isForeign(*ours))) {
    if (comm && event->type == kGroupApi) joinMasks(comm->mask);
    if (other->wants(event->type, ours ? currentSiteMask() : ~0)) {
      Descriptor passed = *event;
      if (Note::in(passed.parent)) passed.parent = nullptr;
      other->start(comm ? comm->siteContext : context, handle, passed);
    }
  }
  if (note && !*handle) {
    *handle = note->handle();
  } else if (note && (event->type & (kColl | kP2p | kProxyOp))) {
    notes.put(*handle, *note);
  }
  return Result::kSuccess;
}

Result stopEvent(void* handle) noexcept {
  if (const std::optional<Note> note = notes.find(handle); note && note->comm != 0) {
    if (!Note::in(handle)) notes.erase(handle);
    if (CommState* const state = comms[note->comm].state) state->operationStops(note->launch);
  }
  if (const SiteProfiler* const other = site; other && !Note::in(handle)) other->table().stopEvent(handle);
  // No other event comes between a launch's start and its stop.
  if (std::exchange(lastLaunch.inProgress, false)) lastLaunch.state->afterLaunch();
  return Result::kSuccess;
}

Result recordEventState(void* handle, int state, void* arguments) noexcept {
  if (state == kProxySleeps) thisProxy.stopAll();
  const SiteProfiler* const other = site;
  if (other && !Note::in(handle)) other->table().recordEventState(handle, state, arguments);
  return Result::kSuccess;
}

Result finalize(void* context) noexcept {
  const SiteProfiler* const other = site;
  if (!Note::in(context)) return other ? other->table().finalize(context) : Result::kSuccess;
  Comm* const comm = liveComm(context);
  if (!comm) return Result::kSuccess;
  comm->context = nullptr;
  if (CommState* const state = comm->state.exchange(nullptr)) state->escort().close(*state);
  if (comm->hasSite && comm->siteContext) other->table().finalize(comm->siteContext);
  const std::lock_guard lock(commsMutex);
  comm->mask = nullptr;
  return Result::kSuccess;
}

template <int kVersion>
constexpr Table kTable = {nccl::kNetworkName, init<kVersion>, startEvent, stopEvent, recordEventState, finalize};

}  // namespace
}  // namespace hushring::plugin::profiler

#pragma GCC visibility push(default)
extern "C" {
constinit auto ncclProfiler_v5 = hushring::plugin::profiler::kTable<5>;
constinit auto ncclProfiler_v6 = hushring::plugin::profiler::kTable<6>;
}
#pragma GCC visibility pop
