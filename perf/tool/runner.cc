#include "tool/runner.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>

#include "base/error.h"
#include "tune/stopwatch.h"

namespace hushring::perf {
namespace {

template <class T>
Bytes bytesOf(T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<uint8_t*>(&value), sizeof value};
}

void tell(const Descriptor& link, ConstBytes bytes) { send(link.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL); }
bool hear(const Descriptor& link, Bytes bytes) { return readAll(link, bytes, "a contender's process") == bytes.size(); }

}  // namespace

// A child shares its parent's rendezvous. Only one of them is ever awake, so their messages cannot mix.
Runner::Runner(const Plan::Contender& contender, const Options& options, World& world, bool apart)
    : options_(options), world_(world) {
  if (!apart) {
    benchmark_ = contender.start();
    return;
  }
  int ends[2];
  child_ = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? fork() : -1;
  if (child_ < 0) throw Error(Error::kSystem, "cannot start a process: ", describeErrno());
  link_ = Descriptor(ends[child_ == 0]);
  close(ends[child_ > 0]);
  if (child_ == 0) serve(contender);
  uint8_t ready = 0;
  awaitChild(bytesOf(ready));
}

Runner::~Runner() {
  if (child_ <= 0) return;
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
}

void Runner::serve(const Plan::Contender& contender) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    benchmark_ = contender.start();
    tell(link_, asBytes("."));
    for (Trial trial{}; hear(link_, bytesOf(trial));) {  // its pointers stay valid in a forked copy
      Outcome outcome = measureHere(trial);
      tell(link_, bytesOf(outcome));
    }
    benchmark_.reset();
    std::exit(0);
  } catch (...) {
    _exit(reportFailure(world_.rank()));  // exit handlers could wait for a kernel that never ends
  }
}

void Runner::awaitChild(Bytes answer) {
  if (!hear(link_, answer)) throw Error(Error::kRemote, "a contender's process has failed");
}

Outcome Runner::measure(const Trial& trial) {
  if (benchmark_) return measureHere(trial);
  Trial copy = trial;
  tell(link_, bytesOf(copy));
  Outcome outcome;
  awaitChild(bytesOf(outcome));
  return outcome;
}

Outcome Runner::measureHere(Trial trial) {
  benchmark_->prepare(trial);
  if (options_.warmUps) benchmark_->run(trial, options_.warmUps);
  world_.ranks.barrier();
  const tuning::Stopwatch watch;
  benchmark_->run(trial, options_.iterations);
  Outcome ours{watch.microseconds() / options_.iterations};

  for (unsigned check = 0; check < options_.checks; ++check) {
    world_.ranks.barrier();  // a rank that is still timing must not compete with one that fills its buffers
    ++trial.values.salt;
    benchmark_->prepare(trial);
    benchmark_->run(trial, 1);
    ours.wrong += benchmark_->countWrong(trial);
  }

  Outcome all;
  for (const Outcome& each : world_.ranks.allGather(ours)) {
    all.microseconds += each.microseconds / world_.size();
    all.wrong += each.wrong;
  }
  return all;
}

void Runner::finish() {
  benchmark_.reset();
  if (child_ <= 0) return;
  shutdown(link_.get(), SHUT_WR);
  int status = 0;
  if (waitpid(std::exchange(child_, 0), &status, 0) < 0 || status != 0) {
    throw Error(Error::kRemote, "a contender's process failed as it ended");
  }
}

}  // namespace hushring::perf
