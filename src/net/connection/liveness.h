// Judges a silent peer by what TCP shows of its machine: whether it is frozen, cut off, or may yet be heard.
//
// TCP doubles its pause after every lost retransmission, so a socket can stay silent for as long again as an outage
// lasted. The kernel's keep-alive probes do not back off, and a frozen process's machine sends and answers them.
#pragma once

#include <optional>
#include <vector>

#include "net/transport/tcp/socket.h"

namespace hushring {

// How long to wait for a peer on a path that has lost nothing: the time-out, and the gaps between keep-alives.
inline Milliseconds silenceLimit(Milliseconds timeout) { return timeout + timeout / 4; }
// How long TCP may still hold bytes back when an outage of this length ends.
Milliseconds backOffAfter(Milliseconds outage);
// How long to wait where an outage cannot be told from any other silence.
inline Milliseconds outageLimit(Milliseconds timeout) { return timeout + backOffAfter(timeout); }

// A time limit that is extended once, by the `extension` that is passed when the limit is first reached.
class Stall {
 public:
  // Adds to the wait, and returns whether it has lasted too long.
  bool outlasts(Milliseconds elapsed, Milliseconds limit, Milliseconds extension) {
    waited_ += elapsed;
    if (waited_ < limit) return false;
    if (!extension_) extension_ = extension;
    return waited_ >= limit + *extension_;
  }

 private:
  Milliseconds waited_{};
  std::optional<Milliseconds> extension_;
};

// For one thread at a time. Its only clock is `tick`, so its owner decides which time counts.
class Liveness {
 public:
  enum class Verdict { kWait, kSilent, kUnreachable };
  static constexpr int kTicksPerTimeout = 16;

  // The peer is heard on `socket`. Each side sends there at least every `keepAlives`, if it sends anything but probes.
  // The sockets must outlive this, and have been given Socket::keepAlive with `probeTimeout`.
  Liveness(const Socket& socket, Milliseconds timeout, Milliseconds probeTimeout,
           std::optional<Milliseconds> keepAlives = std::nullopt);
  // Also watches a socket that carries bytes one way. Its reading end is always sending keep-alive probes, which show
  // at once when an outage ends.
  void addOneWaySocket(const Socket& socket) { flows_.push_back({&socket, betweenProbes()}); }

  // Notes that an authenticated record has come from the peer's process.
  void heard();
  // `waiting` is whether anything has waited for the peer since the last tick. Without that the verdict is kWait.
  Verdict tick(Milliseconds elapsed, bool waiting);

  Milliseconds sinceHeard() const { return sinceHeard_; }
  // Since the peer's machine last sent anything on the first socket, and whether that is as recent as usual.
  Milliseconds sinceAnswered() const { return flows_[0].quiet; }
  bool answers() const { return flows_[0].quiet <= flows_[0].usualGap; }
  bool allAnswer() const;
  // How long TCP may still hold bytes back on some socket. Zero unless there is an outage, or lately was one.
  Milliseconds backOff() const { return backOff_; }

 private:
  struct Flow {
    const Socket* socket;
    Milliseconds usualGap, quiet{};
    uint32_t segments = 0;
  };

  Milliseconds betweenProbes() const;
  // Updates each socket's quiet time. Returns whether a one-way socket is open and has received anything.
  bool observe(Milliseconds elapsed);

  const Milliseconds timeout_, probes_;
  std::vector<Flow> flows_;
  Milliseconds sinceHeard_{}, sinceWaiting_{}, backOff_{};
  Stall unheard_, firstUnanswered_, allUnanswered_;
};

}  // namespace hushring
