#include "coll/aggregator/client.h"

#include <algorithm>
#include <thread>

#include "base/awake_timer.h"
#include "base/counters.h"
#include "base/log.h"
#include "coll/aggregator/protocol.h"
#include "coll/group/backoff.h"
#include "net/transport/tcp/routing.h"

namespace hushring::aggregator {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Milliseconds kRetryDelay(20);
// TCP's retries of an unanswered SYN back off, so each connection attempt is abandoned after a time in this range.
constexpr Milliseconds kShortestAttempt(500), kLongestAttempt(2000);
// How often to retry the handshake: a server that is flooded with strangers may drop a real client along with them.
constexpr unsigned kMaxHangUps = 5;
// Frames moved in each direction by one poll, so that it does not keep the caller from its other work for long.
constexpr unsigned kFramesAtOnce = 8;

// One time limit for all the steps and attempts of joining. With a limit for each, the network could stretch every one.
class JoinDeadline {
 public:
  explicit JoinDeadline(Group& group) : group_(group) {}

  Milliseconds timeout() const { return timeout_; }

  // Polls until `done`. A rank that fails meanwhile, or the limit, ends the wait with an error. The limit is extended
  // by what `backOff` gives when it is reached.
  template <class Done, class BackOff>
  void await(const std::string& obstacle, Done done, BackOff backOff) {
    for (Backoff backoff; !done(); backoff.pause()) {
      group_.checkPeers(true);
      if (!limit_.expired()) continue;
      if (std::exchange(extended_, true)) throw Error(Error::kRemote, obstacle, " for ", describeTimeout(timeout_));
      limit_ = AwakeTimer(backOff());
    }
  }

 private:
  Group& group_;
  const Milliseconds timeout_ = group_.network().settings().timeout;
  AwakeTimer limit_{silenceLimit(timeout_)};
  bool extended_ = false;
};

// A Liveness that its owner's polls drive. A long gap between them is not the peer's fault.
class PolledLiveness {
 public:
  PolledLiveness(const Socket& socket, Milliseconds timeout)
      : liveness_(socket, timeout, timeout), period_(timeout / Liveness::kTicksPerTimeout) {}

  Liveness* operator->() { return &liveness_; }

  Liveness::Verdict poll() {
    const Clock::time_point now = Clock::now();
    if (now - lastTick_ < period_) return Liveness::Verdict::kWait;
    const auto gap = std::chrono::round<Milliseconds>(now - std::exchange(lastTick_, now));
    return liveness_.tick(gap > 2 * period_ ? period_ : gap, true);
  }

 private:
  Liveness liveness_;
  const Milliseconds period_;
  Clock::time_point lastTick_ = Clock::now();
};

// The server may start after the job, and its name may appear or change as a pod's does. So its addresses are tried in
// turn, and looked up again between rounds.
std::unique_ptr<Socket> dial(JoinDeadline& deadline, const HostAndPort& server) {
  std::unique_ptr<Socket> socket;
  Resolution found = lookUp(server);
  size_t next = 0;
  std::string obstacle = "no answer";
  const Milliseconds period = std::clamp(deadline.timeout() / 8, kShortestAttempt, kLongestAttempt);
  AwakeTimer attempt(period), sinceLookUp(period);
  const auto connected = [&] {
    const bool stale = sinceLookUp.expired();
    if (!socket || (attempt.expired() && socket->connectStatus() != 0)) {
      if (next == found.addresses.size()) next = 0;
      if (next == 0 && stale) {
        found = lookUp(server);
        sinceLookUp.restart();
      }
      socket = found.addresses.empty() ? nullptr : Socket::connect(found.addresses[next++]);
      attempt.restart();
    }
    const int status = socket ? socket->connectStatus() : EHOSTUNREACH;
    if (status == 0 || status == EINPROGRESS) return status == 0;
    obstacle = socket ? describeErrno(status) : found.failure;
    socket.reset();
    std::this_thread::sleep_for(kRetryDelay);
    return false;
  };
  deadline.await(obstacle, connected, [] { return Milliseconds(); });
  socket->keepAlive(deadline.timeout());
  return socket;
}

// Connects and runs the handshake. Returns null if the server hangs up without sending anything.
std::unique_ptr<FrameSocket> shakeHands(JoinDeadline& deadline, const HostAndPort& server, const JobKey& key,
                                        const JoinRequest& request) {
  std::unique_ptr<Socket> socket = dial(deadline, server);
  NoiseHandshake noise = handshake(Role::kInitiator, key);
  std::array<uint8_t, Preamble::kBytes + kHandshakeMessageBytes> opening{};
  Preamble{kListener}.encode(opening);
  noise.write(request.encode(), Bytes(opening).subspan(Preamble::kBytes));

  std::array<uint8_t, 1 + kNoiseOverhead> reply{};
  size_t written = 0, received = 0;
  bool hungUp = false;
  PolledLiveness liveness(*socket, deadline.timeout());
  const auto answered = [&] {
    liveness.poll();
    try {
      if (written < opening.size()) written += socket->write(ConstBytes(opening).subspan(written));
      received += socket->read(Bytes(reply).subspan(received));
    } catch (const Error&) {
      hungUp = true;
    }
    return hungUp || received == reply.size();
  };
  deadline.await("no answer to the handshake", answered, [&] { return liveness->backOff(); });
  if (static_cast<Verdict>(reply[0]) == Verdict::kBadHandshake) {
    throw Error(Error::kAuthentication,
                "it refused the handshake: its key is not that of HUSHRING_AGGREGATOR_KEY_FILE, or bytes were changed");
  }
  if (static_cast<Verdict>(reply[0]) == Verdict::kOtherVersion && received >= sizeof(VersionAnswer::Encoded)) {
    throw Error(Error::kUsage, VersionAnswer::explain(reply));
  }
  if (received == 0) return nullptr;
  if (hungUp || static_cast<Verdict>(reply[0]) != Verdict::kContinue) {
    throw Error(Error::kRemote, "what listens there is not `hushring aggregate`");
  }
  try {
    noise.read(ConstBytes(reply).subspan(1), {});
  } catch (const Error&) {
    count(Counter::kAuthFailures);
    throw;
  }
  return std::make_unique<FrameSocket>(std::move(socket), noise.split(), Role::kInitiator);
}

// One member's connection to its team. It cuts messages into frames, and expects totals that are cut alike.
class Client final : public Reducer {
 public:
  Client(Group& group, const std::string& server, const JobKey& key, const JoinRequest& request)
      : server_(server), timeout_(request.timeout), waitsForFrozen_(group.underNccl()) {
    withServerName([&] {
      const HostAndPort address = parseHostAndPort(server).value_or(HostAndPort());
      JoinDeadline deadline(group);
      for (unsigned i = 0; i < kMaxHangUps; ++i) {
        socket_ = shakeHands(deadline, address, key, request);
        if (!socket_ || !joinTeam(deadline)) continue;
        liveness_.emplace(socket_->socket(), timeout_);
        return;
      }
      throw Error(Error::kRemote, "it hung up during the handshake, ", kMaxHangUps, " times", noteOnHangUp());
    });
  }

  std::chrono::microseconds roundTrip() const { return socket_->socket().roundTrip(); }

  bool post(Direction direction, const Message& message) override {
    Queue& queue = queues_[direction];
    if (queue.messages.full()) return false;
    if (owed_ == 0) heard();
    if (direction == kContribution) owed_ += message.bytes;
    queue.messages.push() = message;
    return true;
  }

  std::optional<uint64_t> poll(Direction direction) override {
    Queue& queue = queues_[direction];
    if (queue.done == 0) advanceOrLinger();
    if (queue.done == 0) return std::nullopt;
    const uint64_t bytes = queue.messages[0].bytes;
    queue.messages.pop();
    --queue.done;
    return bytes;
  }

  void abort() noexcept override {
    liveness_.reset();
    socket_.reset();
  }

 private:
  struct Queue {
    Ring<Message, 32> messages;
    size_t done = 0;      // messages finished
    uint64_t offset = 0;  // in the first unfinished message

    bool busy() const { return done < messages.size(); }
    uint8_t* body() { return messages[done].data + offset; }
    Header frame() {
      const Message& message = messages[done];
      return frameOfCodewords(message.type, message.op, message.tag,
                              std::min<size_t>(message.bytes - offset, kFrameBytes));
    }
    void endFrame() {
      offset += frame().bytes;
      if (offset < messages[done].bytes) return;
      offset = 0;
      ++done;
    }
  };

  template <class Body>
  void withServerName(Body body) {
    try {
      body();
    } catch (const Error& error) {
      throw Error(error.kind(), "aggregator ", printable(server_), ": ", error.what());
    }
  }

  // Sends Join and waits until the team is complete. Returns false if the server hangs up without giving a reason, as
  // it does to make room for later handshakes.
  bool joinTeam(JoinDeadline& deadline) {
    bool hungUp = false;
    socket_->send({.kind = RecordKind::kJoin});
    const auto joined = [&] {
      try {
        const Header* header = socket_->flush() ? nextFrame() : nullptr;
        if (header && header->kind != RecordKind::kJoin) throw Error(Error::kRemote, "it sent codewords unasked");
        return header && socket_->receive(nullptr);
      } catch (const Error&) {
        if (!socket_->broken() && !socket_->sending()) throw;
        return hungUp = true;
      }
    };
    // The limit is always extended, since an outage between the server and another node cannot be seen from here.
    deadline.await("the other nodes did not come to it (each must list the same servers in the same order)", joined,
                   [&] { return outageLimit(timeout_) - timeout_; });
    return !hungUp;
  }

  // Holds back a remote error for two grace periods, so that the group can report the failure first. The server ends a
  // team when the first node leaves, and its abort message may be lost, or blame a node that only noticed the loss of
  // another. The group's report is more accurate, but comes after a grace period of its own and then has to travel.
  void advanceOrLinger() {
    try {
      if (!ending_) withServerName([&] { advance(); });
    } catch (const Error& error) {
      if (error.kind() != Error::kRemote || timedOut_) throw;
      ending_.emplace(error, 2 * graceFor(timeout_));
    }
    if (ending_ && ending_->second.expired()) throw Error(ending_->first);
  }

  void advance() {
    if (!socket_ || !liveness_) throw Error(Error::kInternal, "the connection has been closed");
    const uint64_t before = socket_->framesReceived();
    for (unsigned i = 0; i < kFramesAtOnce && sendFrame(); ++i) continue;
    for (unsigned i = 0; i < kFramesAtOnce && receiveFrame(); ++i) continue;

    // A server that owes us totals sends keep-alives. Only whole frames count, so that a trickle cannot hold an
    // allreduce for ever.
    if (socket_->framesReceived() > before || totalWaits_) heard();
    if (liveness_) checkLiveness(*liveness_);
  }

  void heard() {
    if (liveness_) (*liveness_)->heard();
    warned_ = false;
  }

  void checkLiveness(PolledLiveness& liveness) {
    const Liveness::Verdict verdict = liveness.poll();
    if (verdict == Liveness::Verdict::kWait) return;
    timedOut_ = verdict == Liveness::Verdict::kUnreachable || !waitsForFrozen_;
    if (timedOut_) throw Error(Error::kRemote, "it has been silent for ", describeTimeout(timeout_));
    if (!liveness->answers() || std::exchange(warned_, true)) return;
    logWarning("aggregator ", printable(server_), ": it has been silent for ", describeTimeout(timeout_),
               ", though its machine answers; still waiting, since it may be frozen");
  }

  bool sendFrame() {
    Queue& queue = queues_[kContribution];
    if (!queue.busy()) return false;
    if (!socket_->sending()) socket_->send(queue.frame(), queue.body());
    try {
      if (!socket_->flush()) return false;
    } catch (const Error&) {
      while (receiveFrame()) continue;  // the server's abort message says more than a broken pipe
      throw;
    }
    queue.endFrame();
    return true;
  }

  bool receiveFrame() {
    Queue& queue = queues_[kTotal];
    const Header* header = owed_ > 0 ? nextFrame() : nullptr;
    totalWaits_ = header && !queue.busy();
    if (!header || totalWaits_) return false;
    const Header due = queue.frame();
    if (header->kind != due.kind || header->segments != due.segments || header->tag != due.tag ||
        header->bytes != due.bytes) {
      throw Error(Error::kRemote, "it sent another frame than the total that was due");
    }
    if (!socket_->receive(queue.body())) return false;
    owed_ -= due.bytes;
    queue.endFrame();
    return true;
  }

  // Passes over a keep-alive, and throws the reason of an abort.
  const Header* nextFrame() {
    const Header* header = socket_->arriving();
    if (!header || (header->kind != RecordKind::kKeepAlive && header->kind != RecordKind::kAbort)) return header;
    const Header notice = *header;
    if (socket_->receive(reason_.data()) && notice.kind == RecordKind::kAbort) {
      throw Error(Error::kRemote, printable(asText(ConstBytes(reason_).first(notice.bytes))));
    }
    return nullptr;
  }

  const std::string server_;
  const Milliseconds timeout_;
  const bool waitsForFrozen_;
  std::unique_ptr<FrameSocket> socket_;
  std::array<Queue, 2> queues_;
  uint64_t owed_ = 0;        // bytes of totals
  bool totalWaits_ = false;  // a total has arrived, and its receive is not posted yet
  std::optional<PolledLiveness> liveness_;
  bool warned_ = false, timedOut_ = false;
  std::array<uint8_t, kMaxReasonBytes> reason_{};
  std::optional<std::pair<Error, AwakeTimer>> ending_;
};

// The admission key is cached, since its file may be a pipe, which can be read only once.
JobKey keyFor(const Group& group) {
  static const auto* const key = new JobKey(admissionKey(group.network().settings().aggregatorKeyFile));
  if (equalInConstantTime(key->secret(), group.key().secret())) {
    throw Error(Error::kUsage, "HUSHRING_AGGREGATOR_KEY_FILE holds the job's key, which an aggregator must never have");
  }
  return *key;
}

}  // namespace

std::chrono::microseconds join(Group& group, const Secret& groupKey, unsigned lanes) {
  const Settings& settings = group.network().settings();
  if (settings.aggregators.empty()) return {};
  const JobKey key = keyFor(group);
  const Layout& layout = group.layout();
  const uint32_t node = layout.nodeOf(group.rank());
  const size_t rail = std::ranges::find(layout.members(node), group.rank()) - layout.members(node).begin();
  if (rail >= layout.smallestNode()) return {};

  std::chrono::microseconds longest{};
  JoinRequest request{.members = layout.nodes(), .member = node, .timeout = settings.timeout};
  for (unsigned lane = 0; lane < lanes; ++lane) {
    for (unsigned server = 0; server < settings.aggregators.size(); ++server) {
      hkdfExpand(groupKey, asBytes(concat("hushring hear team ", lane, ' ', rail, ' ', server)), request.team);
      const auto client = std::make_shared<Client>(group, settings.aggregators[server], key, request);
      longest = std::max(longest, client->roundTrip());
      group.attach(server, kFirstCollectiveLane + lane, client);
    }
  }
  return longest;
}

}  // namespace hushring::aggregator
