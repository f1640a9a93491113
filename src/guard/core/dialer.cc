#include "guard/core/dialer.h"

#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "guard/core/connection.h"

namespace hushring::guard {
namespace {

using namespace std::chrono_literals;

constexpr auto kSilenceWorthAWarning = 5s;
constexpr auto kPause = 50ms;
// How long a failed stand-in keeps its TCP socket, with its options and its port, for the program to take back.
constexpr auto kKeepAfterFailure = 1s;

}  // namespace

void Dialer::start() {
  Loop::get().watch(ends_.ours(), *this, Side::kStandIn);
  Loop::get().watch(ends_.tcp(), *this, Side::kTcp, true);
}

void Dialer::onEvents(Side side, uint32_t events) {
  if (step_ == Step::kFailed) return;
  if (side == Side::kStandIn) {
    // A listener that has answered may have queued the connection, and must then see a close and not a cut.
    const bool answered = step_ == Step::kShakingHands && handshake_ && handshake_->keyed();
    if (!(events & EPOLLHUP) || holdsWrittenBytes() || answered) return;
    giveUp(ECONNABORTED);
    ends_.close();
    return Loop::get().finish(*this);
  }
  if (step_ == Step::kConnecting && (events & (EPOLLOUT | EPOLLERR | EPOLLHUP))) greet();
  if (step_ == Step::kShakingHands && handshake_) hear(*handshake_);
}

// Unlike TCP, a stand-in takes bytes while it connects, so those must still arrive after a close.
bool Dialer::holdsWrittenBytes() const {
  int waiting = 0;
  return step_ != Step::kFailed && ioctl(ends_.ours(), FIONREAD, &waiting) == 0 &&
         static_cast<size_t>(waiting) > filler_;
}

bool Dialer::serve(Request request, bool) {
  if (request == Request::kFreePorts || !holdsWrittenBytes()) return true;
  if (!limit_) limit_.emplace(settings().timeout);
  Loop::get().startTicking(*this);
  return false;
}

void Dialer::greet() {
  int error = 0;
  socklen_t size = sizeof error;
  libc().getsockopt(ends_.tcp(), SOL_SOCKET, SO_ERROR, &error, &size);
  // After a reset there may still be an answer to read.
  if (error && error != ECONNRESET && error != EPIPE) return giveUp(error);

  Hello hello = {addressOf(ends_.standIn().names.peer), anyAddress_, settings().job};
  handshake_.emplace(Role::kInitiator, jobKey(), std::move(hello), settings().rekeyBytes);
  if (!limit_) limit_.emplace(settings().timeout);
  step_ = Step::kShakingHands;
  stepTimer_ = AwakeTimer(kSilenceWorthAWarning);
  Loop::get().startTicking(*this);
}

void Dialer::hear(Handshake& handshake) {
  while (!handshake.done()) {
    sendBytes(ends_.tcp(), handshake.output());
    const ssize_t got = recv(ends_.tcp(), handshake.space().data(), handshake.space().size(), MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN) return;
    if (got < 0 && errno != ECONNRESET && errno != EPIPE) return giveUp(errno);
    if (got <= 0 && !handshake.heard()) {
      throw Error(Error::kUsage, "the listener closed without an answer: it is not guarded, or has just ended. ",
                  kUnguardedFix);
    }
    if (got <= 0) {
      warn("failed", "the listener ended during the handshake, or the network cut it");
      return giveUp(ECONNRESET);
    }
    handshake.take(got);
    if (handshake.turnedAway() == Answer::kClosed) return giveUp(ECONNREFUSED);
    if (handshake.turnedAway()) return pause();
  }
  {
    // The program asks for the outcome as soon as it can write, and expects to write as soon as it has the outcome.
    const auto lock = lockStandIns();
    dropFiller(ends_.ours(), filler_);
    ends_.standIn().settle(0);
  }
  Loop::get().finish(*this);
  Loop::get().add(std::make_shared<Connection>(std::move(ends_), std::move(handshake).finish()));
}

void Dialer::pause() {
  Loop::unwatch(ends_.tcp());
  disconnect(ends_.tcp());
  step_ = Step::kPausing;
  stepTimer_ = AwakeTimer(kPause, kPause);
}

void Dialer::redial() {
  const Names& names = ends_.standIn().names;
  if (libc().connect(ends_.tcp(), reinterpret_cast<const sockaddr*>(&names.peer), names.size()) != 0 &&
      errno != EINPROGRESS) {
    return giveUp(errno);
  }
  step_ = Step::kConnecting;
  Loop::get().watch(ends_.tcp(), *this, Side::kTcp, true);
}

void Dialer::advance() {
  if (step_ == Step::kFailed) {
    if (!stepTimer_.expired()) return;
    ends_.close();
    Loop::get().finish(*this);
  } else if (limit_ && limit_->expired()) {
    warn("failed", concat("the listener did not finish the handshake within HUSHRING_TIMEOUT: it is stopped, swamped, "
                          "or not guarded. ",
                          kUnguardedFix));
    giveUp(ETIMEDOUT);
  } else if (step_ == Step::kPausing && stepTimer_.expired()) {
    redial();
  } else if (step_ == Step::kShakingHands && handshake_ && !handshake_->heard() && stepTimer_.expired()) {
    warn("is waiting", concat("the listener has not answered: it is stopped, or not guarded. ", kUnguardedFix));
  }
}

// Closing our end gives the stand-in POLLERR, upon which the program may at once take its TCP socket back.
void Dialer::giveUp(int error) {
  disconnect(ends_.tcp());
  ends_.leaveTcp();
  ends_.standIn().settle(error);
  ends_.closeOurs();
  step_ = Step::kFailed;
  handshake_.reset();
  stepTimer_ = AwakeTimer(kKeepAfterFailure);
  Loop::get().startTicking(*this);
}

void Dialer::fail(const Error& cause) {
  if (step_ == Step::kFailed) return Loop::get().finish(*this);
  warn("failed", cause.what());
  giveUp(EACCES);
}

void Dialer::warn(const char* outcome, const std::string& cause) const {
  const Address peer = addressOf(ends_.standIn().names.peer);
  warnOnce(concat("the guarded connection to ", peer.text(), ' ', outcome), cause, peer.host());
}

}  // namespace hushring::guard
