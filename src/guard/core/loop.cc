#include "guard/core/loop.h"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <algorithm>

#include "guard/core/evidence.h"

namespace hushring::guard {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kTick = std::chrono::milliseconds(20);
constexpr timespec kAwaitStep = {0, 200'000};
// About five seconds. The thread may need a lock that a signal handler's own thread holds.
constexpr unsigned kStepsWithoutTurn = 20'000;

std::atomic<Loop*> instance;  // never destroyed

// Not through libc's name, which the guard wraps.
int control(int epoll, int operation, int descriptor, epoll_event event) {
  return static_cast<int>(syscall(SYS_epoll_ctl, epoll, operation, descriptor, &event));
}

// From Linux 6.12 a thread with a short slice runs as soon as it wakes, at no greater share of the CPU. NCCL spins on
// its sockets, so where ranks share cores each message would else wait for the end of a spinning thread's slice.
void askForShortSlices() {
  struct {  // sched_attr, which glibc lacks before 2.41
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 || attributes.policy != SCHED_OTHER) return;
  attributes.runtime = 100'000;  // nanoseconds, the least
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

Ends::Ends(std::shared_ptr<StandIn> standIn, Descriptor ours)
    : standIn_(std::move(standIn)), tcp_(standIn_->tcp.get()), ours_(std::move(ours)) {}

Ends::Ends(Ends&& other) noexcept
    : standIn_(std::move(other.standIn_)), tcp_(std::exchange(other.tcp_, -1)), ours_(std::move(other.ours_)) {}

// Closing alone would not end a watch while a child that is just being forked has a copy.
void Ends::leaveTcp() { Loop::unwatch(std::exchange(tcp_, -1)); }

void Ends::closeOurs() {
  Loop::unwatch(ours_.get());
  ours_ = {};
}

void Ends::close() {
  if (!standIn_) return;
  leaveTcp();
  closeOurs();
  const auto lock = lockStandIns();
  // A linger time of the program's would block this thread, and one of zero would drop what is yet to be sent.
  const linger none{};
  if (standIn_->tcp) libc().setsockopt(standIn_->tcp.get(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
  standIn_->tcp = {};
}

Loop::Loop()
    : epoll_(privateCopy(Descriptor(checked(epoll_create1(EPOLL_CLOEXEC))).get())),
      wakeUp_(privateCopy(Descriptor(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))).get())) {
  checked(control(epoll_.get(), EPOLL_CTL_ADD, wakeUp_.get(), {.events = EPOLLIN | EPOLLET}));
}

void Loop::run() {
  askForShortSlices();
  {
    const auto started = lockStandIns();
  }  // by then get() gives this loop
  for (;; ++turns_) {
    try {
      turn();
    } catch (const std::bad_alloc&) {
      std::this_thread::sleep_for(kTick);
    }
  }
}

Loop& Loop::start() {
  if (!instance || instance.load()->mark_.inherited()) {
    std::unique_ptr<Loop> loop(new Loop);
    startThread("hushring-guard", [running = loop.get()] { running->run(); }).detach();
    instance = loop.release();
  }
  return *instance;
}

Loop& Loop::get() { return *instance; }

void Loop::await(Request request) noexcept {
  Loop* const loop = instance;
  if (!loop || loop->process_ != getpid()) return;
  const int cause = errno;
  Requests& requests = loop->requests_[static_cast<size_t>(request)];
  const uint64_t number = ++requests.made;
  loop->wake();
  uint64_t turns = loop->turns_;
  for (unsigned steps = 0; requests.served < number && steps < kStepsWithoutTurn; ++steps) {
    syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &kAwaitStep, nullptr);  // libc's is a cancellation point
    if (const uint64_t now = loop->turns_; std::exchange(turns, now) != now) steps = 0;
  }
  errno = cause;
}

void Loop::wake() const noexcept {
  const uint64_t one = 1;
  syscall(SYS_write, wakeUp_.get(), &one, sizeof one);
}

void Loop::post(std::shared_ptr<Source> source) {
  {
    const auto lock = lockStandIns();
    posted_.push_back(std::move(source));
  }
  wake();
}

void Loop::add(std::shared_ptr<Source> source) {
  Source& added = *source;
  sources_.emplace(&added, std::move(source));
  for (Requests& requests : requests_) {
    if (requests.serving != requests.served) requests.remaining.emplace(&added, true);
  }
  call(added, [&] { added.start(); });
}

void Loop::finish(Source& source) noexcept {
  if (!std::exchange(source.finished_, true)) source.finishedBefore_ = std::exchange(lastFinished_, &source);
}

void Loop::watch(int descriptor, Source& source, Side side, bool forWriting) {
  const epoll_event event = {EPOLLIN | EPOLLRDHUP | EPOLLET | (forWriting ? EPOLLOUT : 0u),
                             {.u64 = reinterpret_cast<uintptr_t>(&source) | static_cast<uintptr_t>(side)}};
  if (control(epoll_.get(), EPOLL_CTL_MOD, descriptor, event) != 0)
    checked(control(epoll_.get(), EPOLL_CTL_ADD, descriptor, event));
}

void Loop::unwatch(int descriptor) noexcept {
  if (descriptor >= 0) control(get().epoll_.get(), EPOLL_CTL_DEL, descriptor, {});
}

template <class Call>
void Loop::call(Source& source, Call function) {
  if (source.finished_) return;
  try {
    function();
  } catch (const std::exception&) {
    if (!source.finished_) source.fail(currentError());
  }
}

void Loop::takePosted() {
  std::vector<std::shared_ptr<Source>> posted;
  {
    const auto lock = lockStandIns();
    posted.swap(posted_);
  }
  for (std::shared_ptr<Source>& source : posted) add(std::move(source));
}

void Loop::serveRequests() {
  for (size_t kind = 0; kind < requests_.size(); ++kind) {
    Requests& requests = requests_[kind];
    const uint64_t made = requests.made;
    if (made == requests.served) continue;
    if (requests.serving == requests.served) {
      takePosted();
      for (const auto& [source, owner] : sources_) requests.remaining.emplace(source, true);
      requests.serving = made;
    }
    for (auto each = requests.remaining.begin(); each != requests.remaining.end();) {
      bool served = true;
      call(*each->first,
           [&] { served = each->first->serve(static_cast<Request>(kind), std::exchange(each->second, false)); });
      each = served ? requests.remaining.erase(each) : std::next(each);
    }
    if (!requests.remaining.empty()) continue;
    // On this thread, since the one that leaves may be in a signal handler.
    if (static_cast<Request>(kind) == Request::kCloseAll) reportAtExit();
    requests.served = requests.serving;
  }
}

void Loop::turn() {
  const bool awaited = std::ranges::any_of(requests_, [](const Requests& each) { return each.made != each.served; });
  const int timeout = !resumed_.empty() ? 0 : awaited ? 1 : ticking_.empty() ? -1 : static_cast<int>(kTick.count());
  std::array<epoll_event, 64> events;
  const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), timeout);
  if (ready < 0 && errno != EINTR) {
    warnOnce("the guard has stopped", "the program has closed descriptors that it did not open");
    for (;;) pause();
  }

  due_.clear();
  due_.swap(resumed_);
  for (const epoll_event& event : std::span(events).first(std::max(ready, 0))) {
    const uintptr_t tag = event.data.u64;
    if (auto* const source = reinterpret_cast<Source*>(tag & ~uintptr_t{1})) {
      std::erase(due_, source);
      call(*source, [&] { source->onEvents(static_cast<Side>(tag & 1), event.events); });
    } else {
      takePosted();
    }
  }
  if (!ticking_.empty() && Clock::now() >= nextTick_) {
    nextTick_ = Clock::now() + kTick;
    due_.insert(due_.end(), ticking_.begin(), ticking_.end());
  }
  std::ranges::sort(due_);
  due_.erase(std::unique(due_.begin(), due_.end()), due_.end());
  for (Source* source : due_) call(*source, [&] { source->advance(); });
  serveRequests();

  std::erase_if(resumed_, [](const Source* source) { return source->finished_; });
  while (Source* const source = lastFinished_) {
    lastFinished_ = source->finishedBefore_;
    ticking_.erase(source);
    for (Requests& requests : requests_) requests.remaining.erase(source);
    sources_.erase(source);
  }
}

}  // namespace hushring::guard
