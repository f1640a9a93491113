#include "net/connection/reactor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/serial.h"
#include "base/thread.h"

namespace hushring {
namespace {

constexpr uint64_t kWakeupId = 0;

// Logs a handler's exception, so that one connection's error does not end the thread that serves them all.
template <class Handler, class... Arguments>
void call(const Handler& handler, Arguments... arguments) noexcept {
  try {
    if (handler) handler(arguments...);
  } catch (const std::exception& error) {
    logWarning("in the background: ", error.what());
  }
}

}  // namespace

Reactor::Watch::Watch(Reactor& reactor, int descriptor, Handlers handlers)
    : reactor_(reactor), descriptor_(descriptor) {
  const auto lock = reactor.lock();
  const Milliseconds period = handlers.period;
  id_ = takeSerial(reactor.lastId_, "sockets") + 1;
  const auto entry = reactor.watches_.emplace(id_, std::make_shared<Handlers>(std::move(handlers))).first;
  try {
    if (descriptor >= 0) reactor.listenTo(descriptor, id_);  // a mere timer has none
  } catch (...) {
    reactor.watches_.erase(entry);
    throw;
  }
  if (period < reactor.period_) {
    if (reactor.period_ == Milliseconds::max()) reactor.lastTick_ = Clock::now();
    reactor.period_ = period;
    reactor.wake();
  }
}

Reactor::Watch::~Watch() {
  const auto lock = reactor_.lock();
  mute();
  reactor_.watches_.erase(id_);
}

void Reactor::Watch::mute() noexcept { epoll_ctl(reactor_.epoll_.get(), EPOLL_CTL_DEL, descriptor_, nullptr); }

void Reactor::Watch::unmute() { reactor_.listenTo(descriptor_, id_); }

Reactor::Reactor() : epoll_(epoll_create1(EPOLL_CLOEXEC)), wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!epoll_ || !wakeup_) throw Error(Error::kSystem, "cannot create an event queue: ", describeErrno());
  listenTo(wakeup_.get(), kWakeupId);
  thread_ = startThread("hushring-net", [this] { run(); });
}

Reactor::~Reactor() {
  {
    const auto held = lock();
    stopping_ = true;
  }
  wake();
  thread_.join();
}

void Reactor::listenTo(int descriptor, uint64_t id) {
  epoll_event event{EPOLLIN, {.u64 = id}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0 && errno != EEXIST) {
    throw Error(Error::kSystem, "cannot watch a socket: ", describeErrno());
  }
}

void Reactor::wake() noexcept { eventfd_write(wakeup_.get(), 1); }

int Reactor::millisecondsToTick() const {
  if (period_ == Milliseconds::max()) return -1;
  return std::max<int>(std::chrono::ceil<Milliseconds>(lastTick_ + period_ - Clock::now()).count(), 0);
}

void Reactor::run() {
  std::array<epoll_event, 64> events{};
  for (auto held = lock(); !stopping_;) {
    const int timeout = millisecondsToTick();
    held.unlock();
    const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), timeout);
    held.lock();
    for (const epoll_event& event : std::span(events).first(std::max(ready, 0))) {
      const uint64_t id = event.data.u64;
      if (eventfd_t ignored = 0; id == kWakeupId) eventfd_read(wakeup_.get(), &ignored);
      if (const auto entry = watches_.find(id); entry != watches_.end()) {
        const auto handlers = entry->second;
        call(handlers->onReadable);
      }
    }
    if (millisecondsToTick() == 0) tick();
  }
}

void Reactor::tick() {
  const auto now = Clock::now();
  // A tick that is over a period late means that the process was stopped, so it counts as one period.
  const auto gap = std::chrono::round<Milliseconds>(now - lastTick_);
  const auto elapsed = gap > 2 * period_ ? period_ : gap;
  lastTick_ = now;
  for (auto entry = watches_.begin(); entry != watches_.end();) {
    const auto [id, handlers] = *entry;
    call(handlers->onTick, elapsed);
    entry = watches_.upper_bound(id);
  }
  period_ = Milliseconds::max();
  for (const auto& [id, handlers] : watches_) period_ = std::min(period_, handlers->period);
}

}  // namespace hushring
