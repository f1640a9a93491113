#include "coll/communicator.h"

#include "base/log.h"
#include "coll/group/backoff.h"

namespace hushring {
namespace {

using namespace std::chrono_literals;

// Waking a thread takes longer than sending a small message. So while operations keep being started, the background
// thread polls at this interval and needs no wake-up. Once they stop it sleeps, and the next start wakes it.
constexpr auto kNap = 500us;
constexpr auto kLongestSleep = 500ms;

}  // namespace

Communicator::Communicator(Identity identity, LocalMember local, const MemberTable& table, Workspace& workspace,
                           GpuMemory* gpu, const Options& options)
    : polledByCaller_(options.polledByCaller),
      group_(std::move(identity), std::move(local), table, workspace, gpu),
      maskingLimit_(std::min(options.sliceBytes, hearSettings().rekeyBytes)),
      maskedBlockBytes_(hear::blockBytesFor(layout(), maskingLimit_)),
      dispatcher_(group_, options.concurrency),
      planner_(group_.layout(), group_.rank(), Profile::parse(confirm(), "rank 0's profile"), options.sliceBytes,
               maskedBlockBytes_),
      background_(startThread("hushring-coll", [this] { serve(); })) {}

// Every rank plans by rank 0's profile, so that all decide alike.
std::string Communicator::confirm() {
  Profile profile = group_.network().profile();
  profile.link = group_.network().link(group_.interface());
  // Only a shortage counts: a node with fewer ranks than the others says nothing of their cores.
  if (const std::optional<uint32_t> cores = group_.nodeCores();
      !profile.nodeCores && cores && *cores < layout().members(layout().nodeOf(rank())).size()) {
    profile.nodeCores = cores;
  }
  try {
    std::string note = dispatcher_.confirm(profile.json());
    if (hearSettings().on && layout().nodes() > 1) dispatcher_.startMasking(maskedBlockBytes_, maskingLimit_);
    return note;
  } catch (...) {
    throw dispatcher_.fail(currentError());
  }
}

Communicator::~Communicator() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  background_.join();
  try {
    close();
  } catch (const std::exception& error) {
    logWarning("in closing a communicator: ", error.what());
  }
}

void Communicator::close() {
  const std::lock_guard driving(driving_);
  if (failed_) return;
  std::unique_lock lock(mutex_);
  failure_.emplace(Error::kUsage, "the communicator has been destroyed");
  const bool pending = !dispatcher_.idle() || submitted_.first;
  lock.unlock();
  if (pending) return fail({Error::kUsage, "the communicator was destroyed with operations pending"});
  failed_ = true;
  dispatcher_.leave();
}

void Communicator::reserve(uint64_t scratchBytes, bool onDevice) {
  const std::lock_guard driving(driving_);
  dispatcher_.reserve(scratchBytes, onDevice);
}

void Communicator::attach(const std::function<std::shared_ptr<Reducer>(Bytes pool)>& open) {
  const std::lock_guard driving(driving_);
  dispatcher_.attach(open);
}

void Communicator::submit(Operation& operation) {
  mark_.requireSameProcess("communicator");
  if (operation.pending()) throw Error(Error::kUsage, "the request is already running");
  if (operation.kind != Operation::Kind::kCollective) {
    if (operation.route.peer >= ranks()) {
      throw Error(Error::kUsage, "the peer is ", static_cast<int>(operation.route.peer), ", and there are ", ranks(),
                  " ranks");
    }
    if (operation.kind == Operation::Kind::kSend && operation.message.bytes > kMaxMessageBytes) {
      throw Error(Error::kUsage, "a message of ", operation.message.bytes, " bytes is over the limit of ",
                  kMaxMessageBytes);
    }
    if (!operation.message.data && operation.message.bytes > 0)
      throw Error(Error::kUsage, "a buffer's address is null");
  }
  const std::lock_guard lock(mutex_);
  if (failure_) throw Error(*failure_);
  submitted_.push(operation);
  operation.pending_.store(true, std::memory_order_relaxed);
  anySubmitted_ = busy_ = true;
}

void Communicator::start(Operation& operation) {
  submit(operation);
  tryToAdvance();
  if (polledByCaller_ || !busy_) return;
  ++starts_;
  wakeBackground();
}

void Communicator::wakeBackground() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(asleep_, false)) wake_.notify_one();
}

bool Communicator::test(const Operation& operation) {
  if (!operation.pending()) return true;
  mark_.requireSameProcess("communicator");
  tryToAdvance();
  return !operation.pending();
}

void Communicator::wait(const Operation& operation) {
  if (test(operation)) return;
  ++waiters_;
  for (Backoff backoff; !test(operation);) whileWaiting_ ? whileWaiting_() : backoff.pause();
  if (--waiters_ == 0 && busy_ && !polledByCaller_) wakeBackground();
}

void Communicator::run(Operation& operation) {
  submit(operation);
  wait(operation);
}

void Communicator::abort(const Error& cause) {
  if (inherited()) return;
  const std::lock_guard driving(driving_);
  fail(cause);
}

void Communicator::tryToAdvance() noexcept {
  const std::unique_lock driving(driving_, std::try_to_lock);
  if (!driving || failed_) return;
  try {
    try {
      if (fault_) std::rethrow_exception(fault_);
      takeSubmitted();
      dispatcher_.advance();
      if (!dispatcher_.idle()) {
        if (ThreadPool& pool = group_.workspace().threadPool; pool.callerHelps()) pool.help();
      } else if (const std::lock_guard lock(mutex_); !submitted_.first) {
        busy_ = false;
      }
    } catch (...) {
      fault_ = std::current_exception();
      fail(currentError());
    }
  } catch (const std::exception& error) {
    logWarning("in failing a communicator: ", error.what());  // out of memory; the next pass tries again
  }
}

void Communicator::takeSubmitted() {
  if (!anySubmitted_) return;
  const std::lock_guard lock(mutex_);
  while (submitted_.first) dispatcher_.add(submitted_.pop());
  anySubmitted_ = false;
}

void Communicator::fail(const Error& error) {
  if (failed_) return;
  const std::lock_guard lock(mutex_);  // so that nothing starts in between
  while (submitted_.first) dispatcher_.add(submitted_.pop());
  failure_ = dispatcher_.fail(error);
  failed_ = true;
  anySubmitted_ = busy_ = false;
}

void Communicator::serve() {
  try {
    if (group_.gpu()) group_.gpu()->adoptThread();
  } catch (const Error& error) {
    return abort(error);
  }
  // Even when idle, this thread wakes now and then to detect and forward a failure.
  const Milliseconds timeout = group_.network().settings().timeout;
  const Milliseconds sleep = std::min<Milliseconds>(timeout / 32, kLongestSleep);
  uint64_t seenStarts = 0;
  std::optional<Backoff> backoff;
  for (std::unique_lock lock(mutex_); !stopping_;) {
    const bool needed = busy_ && waiters_ == 0 && !polledByCaller_;
    if (!needed) {
      backoff.reset();
      const uint64_t starts = starts_;
      asleep_ = std::exchange(seenStarts, starts) == starts && (!busy_ || waiters_ > 0 || polledByCaller_);
      const Milliseconds longest = group_.failing() && !failed_ ? graceFor(timeout) / 8 : sleep;
      wake_.wait_for(lock, asleep_ ? longest : std::chrono::microseconds(kNap));
      asleep_ = false;
    }
    lock.unlock();
    if (waiters_ == 0) tryToAdvance();
    if (needed) (backoff ? *backoff : backoff.emplace()).pause();
    lock.lock();
  }
}

}  // namespace hushring
