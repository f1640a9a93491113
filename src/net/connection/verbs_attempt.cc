#include "net/connection/verbs_attempt.h"

#include <algorithm>
#include <bit>

#include "base/log.h"

namespace hushring {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// For a trial with something to fall back on. At the default time-out the NIC sends a lost packet again within it.
constexpr Milliseconds kLongestTrial = 10s;
// For one that is unlikely to pass: on a rail that is slower than the first, or where no trial ever has and one failed.
constexpr Milliseconds kShortTrial = 1s;
constexpr int kTimeoutsRemembered = 10;  // a path that failed is tried again after this many time-outs

// Thousands of connections may meet the same obstacle.
LogLevel warningOnce(std::atomic<bool>& warned) { return warned.exchange(true) ? LogLevel::kInfo : LogLevel::kWarning; }

}  // namespace

VerbsAttempt::VerbsAttempt(const Endpoint& endpoint, const SessionKeys& keys, Socket& control,
                           std::vector<uint8_t> sealedRoute, std::set<size_t>& triedNics)
    : endpoint_(endpoint),
      rails_(*endpoint.rails),
      keys_(keys),
      control_(control),
      triedNics_(triedNics),
      record_(std::move(sealedRoute)),
      silence_(outageLimit(endpoint.settings.timeout)),
      waiting_(endpoint.settings.timeout) {}

VerbsAttempt::Outcome VerbsAttempt::poll() {
  if (step_ == Step::kAwaitingPeer && !readReadiness()) return Outcome::kPending;
  if (step_ == Step::kInTrial && control_.hungUp())
    throw Error(Error::kRemote, "the peer hung up during the handshake");
  const Step step = step_;
  try {
    if (step == Step::kOpening) open();
    if (step == Step::kAwaitingPeer) startTrial();
    if (step == Step::kOpening || !finishTrial()) return Outcome::kPending;
  } catch (const Error& error) {
    if (error.kind() == Error::kAuthentication) throw;
    return giveUp(error);
  }
  return Outcome::kConnected;
}

// Writes once and does not retry, since a new socket's buffer has room for all that a handshake sends.
void VerbsAttempt::write(ConstBytes record) {
  if (control_.write(record) != record.size()) throw Error(Error::kSystem, "a handshake does not fit its socket");
}

QueuePairs::RailSet VerbsAttempt::railsThatFailed(size_t nic) const {
  const auto lock = endpoint_.reactor.lock();
  const auto known = rails_.trials.failures.find({control_.peer().host(), nic, peerNic_.value_or(0)});
  const bool recent = known != rails_.trials.failures.end() &&
                      Clock::now() - known->second.time < kTimeoutsRemembered * endpoint_.settings.timeout;
  return recent ? known->second.rails : 0;
}

// NCCL's PXN keeps a send on its receiver's rail, and we turn PXN off. So where a fabric does not route between rails,
// a connection can leave from our NIC of the receiver's number.
std::vector<size_t> VerbsAttempt::nicsToTry() const {
  if (!peerNic_) return {};
  std::vector<size_t> nics = {rails_.fabricNics[0]};
  if (keys_.rails() == 1 && *peerNic_ != nics[0] && *peerNic_ < rails_.transport.nics.size()) {
    const auto lock = endpoint_.reactor.lock();
    nics.insert(rails_.trials.matchedNics.contains(*peerNic_) ? nics.begin() : nics.end(), *peerNic_);
  }
  std::erase_if(
      nics, [&](size_t nic) { return triedNics_.contains(nic) || (keys_.canFallBack() && railsThatFailed(nic) & 1); });
  return nics;
}

void VerbsAttempt::open() {
  const std::vector<uint8_t> route = keys_.openRoutes(record_).at(0);
  if (route.empty()) throw Error(Error::kRemote, "the peer sent a bad address for verbs");
  peerNic_ = route[0];
  const std::vector<size_t> choices = nicsToTry();
  if (choices.empty()) throw Error(Error::kRemote, "a recent trial transfer to it failed");
  std::vector<size_t> nics(rails_.fabricNics.begin(), rails_.fabricNics.begin() + keys_.rails());
  nic_ = nics[0] = choices[0];
  triedNics_.insert(nics[0]);
  skipped_ = railsThatFailed(nics[0]) & ~1;
  queuePairs_ = rails_.transport.fabric->openQueuePairs(nics, true);
  queuePairs_->meet(route);
  step_ = Step::kAwaitingPeer;
  write(keys_.sealRoutes({queuePairs_->address()}));
}

// The trial's clock starts only once the responder says that it is ready, so a busy or frozen one does not fail it.
bool VerbsAttempt::readReadiness() {
  try {
    recordBytes_ += control_.read(Bytes(record_).subspan(recordBytes_));
  } catch (const Error& error) {
    throw Error(Error::kRemote, "the peer hung up during the handshake: ", error.what());
  }
  if (recordBytes_ == record_.size()) return true;
  const uint32_t segments = control_.segmentsReceived().value_or(segments_);
  const bool mayBeFrozen = endpoint_.underNccl && recordBytes_ == 0;
  if (std::exchange(segments_, segments) != segments && mayBeFrozen) silence_.restart();
  const Milliseconds timeout = endpoint_.settings.timeout;
  if (silence_.expired()) {
    throw Error(Error::kRemote, "the peer did not finish the handshake within ", describeTimeout(timeout));
  }
  if (waiting_.expired() && mayBeFrozen && !std::exchange(warned_, true)) {
    logWarning(keys_.peer().name, " has not finished a handshake for ", describeTimeout(timeout),
               "; still waiting while its machine answers, since it may only be frozen");
  }
  return false;
}

void VerbsAttempt::startTrial() {
  step_ = Step::kInTrial;
  keys_.openTrialRecord(record_);
  trialLimit_ = endpoint_.settings.timeout;
  if (keys_.canFallBack() || !nicsToTry().empty()) {
    const auto lock = endpoint_.reactor.lock();
    const bool hopeless = !rails_.trials.anyPassed && !rails_.trials.failures.empty() && triedNics_.size() == 1;
    trialLimit_ = std::min(trialLimit_ / 4, hopeless ? kShortTrial : kLongestTrial);
  }
  trial_ = AwakeTimer(trialLimit_);
  queuePairs_->startTrial(~skipped_);
}

bool VerbsAttempt::finishTrial() {
  const bool late = trial_.expired();
  const auto [pending, passed] = queuePairs_->pollTrial();
  if (!(passed & 1)) {
    if (pending & 1 && !late) return false;
    throw Error(Error::kRemote, "a trial transfer over verbs ", queuePairs_->describeRail(0), " failed within ",
                std::chrono::duration<double>(trialLimit_).count(),
                " s; check the ports' links and MTUs, NCCL_IB_HCA and NCCL_IB_GID_INDEX");
  }
  if (pending != 0 && !std::exchange(firstRailPassed_, true)) {
    trial_ = AwakeTimer(std::min(trialLimit_, kShortTrial));
    return false;
  }
  if (pending != 0 && !late) return false;

  const auto failed = static_cast<QueuePairs::RailSet>(((1U << keys_.rails()) - 1) & ~passed);
  const size_t nic = nic_.value_or(0);
  {
    const auto lock = endpoint_.reactor.lock();
    rails_.trials.anyPassed = true;
    if (nic != rails_.fabricNics[0]) rails_.trials.matchedNics.insert(nic);
    if (failed & ~skipped_) {
      static std::atomic<bool> warned = false;
      logParts(warningOnce(warned), "not striping over a rail that does not lead to ", keys_.peer().name,
               ": a trial transfer ", queuePairs_->describeRail(std::countr_zero<uint8_t>(failed & ~skipped_)),
               " failed");
      rails_.trials.failures[{control_.peer().host(), nic, peerNic_.value_or(0)}] = {Clock::now(), failed};
    }
  }
  queuePairs_->keepRails(passed);
  step_ = Step::kDone;
  write(keys_.sealTrialRecord({passed}));
  return true;
}

VerbsAttempt::Outcome VerbsAttempt::giveUp(const Error& cause) {
  queuePairs_.reset();
  if (nic_) {
    const auto lock = endpoint_.reactor.lock();
    rails_.trials.failures[{control_.peer().host(), *nic_, peerNic_.value_or(0)}] = {Clock::now(), 1};
  }
  if (!nicsToTry().empty()) {
    logInfo("trying the NIC on the rail of ", keys_.peer().name, ", since ", cause.what());
    return Outcome::kTryAnotherNic;
  }
  if (keys_.canFallBack()) {
    static std::atomic<bool> warned = false;
    logParts(warningOnce(warned), "using TCP with ", keys_.peer().name,
             ", and any other peer that verbs does not reach: ", cause.what());
    return Outcome::kUseTcp;
  }
  try {
    // A record that was sealed already is never sealed again, or its nonce would repeat.
    if (step_ == Step::kOpening) write(keys_.sealRefusal(cause));
    if (step_ == Step::kInTrial) write(keys_.sealTrialRefusal(cause));
  } catch (const Error&) {
    throw Error(cause);  // the peer has gone, and ours is the better account
  }
  throw Error(cause);
}

}  // namespace hushring
