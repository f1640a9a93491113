#include "coll/aggregator/team.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/serial.h"
#include "base/thread.h"

namespace hushring::aggregator {
namespace {

// A team whose machines have all gone at once must not hold its memory for ever.
constexpr Milliseconds kLongestIdleOutage = std::chrono::hours(1);

}  // namespace

Team::Team(Sockets sockets, std::chrono::milliseconds timeout, int stop)
    : size_(sockets.size()),
      keepAlivePeriod_(timeout / 8),
      tickPeriod_(timeout / Liveness::kTicksPerTimeout),
      longestIdleOutage_(std::max(timeout, kLongestIdleOutage)),
      members_(size_),
      events_(size_ + 1) {
  for (size_t i = 0; i < size_; ++i) {
    sockets[i]->socket().keepAlive(timeout);
    members_[i].liveness.emplace(sockets[i]->socket(), timeout, timeout);
    members_[i].socket = std::move(sockets[i]);
  }
  events_.back() = {stop, POLLIN};
  thread_ = startThread("hushring-team", [this] { run(); });
}

void Team::run() {
  try {
    serve();
  } catch (const std::exception& error) {
    logWarning("a team of ", size_, " has failed: ", error.what());
    for (Member& member : members_) {
      if (member.socket) member.socket->sendAbort(error.what());
    }
  }
  totals_.clear();
  ended_ = true;  // set before the sockets close, since the members may then reconnect at once
  members_.clear();
}

void Team::serve() {
  for (Member& member : members_) member.socket->send({.kind = RecordKind::kJoin});
  for (bool moved = true; review();) {
    if (!wait(!moved)) throw Error(Error::kSystem, "it is shutting down");
    moved = false;
    const auto forEachMember = [&](auto step) {
      for (size_t i = 0; i < size_; ++i) {
        try {
          if (members_[i].socket) moved |= step(i);
        } catch (const Error& error) {
          throw Error(error.kind(), "node ", i, " (", members_[i].socket->peer().host(), "): ", error.what());
        }
      }
    };
    forEachMember([&](size_t i) {
      const bool received = events_[i].revents != 0 && receive(members_[i]);
      return combine(i) || received;
    });
    const Clock::time_point now = Clock::now();
    forEachMember([&](size_t i) { return answer(members_[i], now); });
    watchMachines(now);
  }
}

// A broken socket is only a member that has left. Anything else that is wrong with one ends the team.
bool Team::receive(Member& member) {
  if (member.held) return false;
  try {
    const Header* const arriving = member.socket->arriving();
    if (!arriving) return false;
    const Header header = *arriving;
    if (!member.socket->receive(member.inbox->data())) return false;
    member.held = header;
    if (member.answered == member.combined) member.lastSent = Clock::now();  // it has only now begun to wait
  } catch (const Error&) {
    if (!member.socket->broken()) throw;
    member.socket.reset();
  }
  return true;
}

bool Team::combine(size_t index) {
  Member& member = members_[index];
  if (!member.held || member.combined >= freed_ + kWindow) return false;
  const Header header = *member.held;
  Arithmetic combination = combinationOf(header);
  Total& total = totals_[member.combined % kWindow];
  const bool opens = member.combined == opened_;
  if (!opens && (header.segments != total.header.segments || header.tag != total.header.tag ||
                 header.bytes != total.header.bytes)) {
    throw Error(Error::kRemote, "the ranks disagree on an allreduce: its frame differs from another node's");
  }
  // Floats round, so they are combined in the members' order: timing must not change the result's bits.
  if (isFloat(combination.type) && index != (opens ? 0 : total.contributions)) return false;

  if (opens) {
    std::swap(total.codewords, member.inbox);
    total.header = frameOfCodewords(combination.type, combination.op, header.tag, header.bytes);
    total.contributions = 0;
    takeSerial(opened_, "frames");
  } else {
    combination.left = combination.to = total.codewords->data();
    combination.right = member.inbox->data();
    computeOnHost(combination);
  }
  if (++total.contributions == size_) ++complete_;
  ++member.combined;
  member.held.reset();
  return true;
}

bool Team::answer(Member& member, Clock::time_point now) {
  FrameSocket& socket = *member.socket;
  if (!socket.sending()) {
    member.answering = member.answered < complete_;
    const bool waits = member.held || member.answered < member.combined;
    if (member.answering) {
      const Total& total = totals_[member.answered % kWindow];
      socket.send(total.header, total.codewords->data());
    } else if (waits && now - member.lastSent >= keepAlivePeriod_) {
      socket.send({.kind = RecordKind::kKeepAlive});
    } else {
      return false;
    }
  }
  try {
    if (!socket.flush()) return false;
    member.lastSent = now;
    member.answered += std::exchange(member.answering, false);
  } catch (const Error&) {
    member.socket.reset();
  }
  return true;
}

// Only an unreachable machine is dropped. A member may be late or frozen for any time, since its own group decides when
// that is a failure.
void Team::watchMachines(Clock::time_point now) {
  if (now - lastTick_ < tickPeriod_) return;
  const auto gap = std::chrono::round<Milliseconds>(now - std::exchange(lastTick_, now));
  // A long gap means that this process was stopped.
  const Milliseconds elapsed = gap > 2 * tickPeriod_ ? tickPeriod_ : gap;
  const bool needed = anyWaits() || std::ranges::any_of(members_, [](const Member& member) { return !member.socket; });
  for (Member& member : members_) {
    if (!member.socket || !member.liveness) continue;
    const bool waiting = needed || member.liveness->sinceAnswered() > longestIdleOutage_;
    if (member.liveness->tick(elapsed, waiting) == Liveness::Verdict::kUnreachable) member.socket.reset();
  }
}

bool Team::anyWaits() const {
  return std::ranges::any_of(members_,
                             [](const Member& member) { return member.held || member.answered < member.combined; });
}

// A member that has all of its totals may leave while others still get theirs.
bool Team::review() {
  if (std::ranges::none_of(members_, [](const Member& member) { return member.socket != nullptr; })) return false;
  uint64_t wanted = opened_;
  freed_ = complete_;
  for (const Member& member : members_) {
    if (!member.socket) continue;
    freed_ = std::min(freed_, member.answered);
    wanted = std::max(wanted, member.combined + member.held.has_value());
  }
  for (size_t i = 0; i < size_; ++i) {
    if (!members_[i].socket && members_[i].combined < wanted) {
      throw Error(Error::kRemote, "node ", i, " has left or was cut off, and a total needs it");
    }
  }
  return true;
}

bool Team::wait(bool block) {
  for (size_t i = 0; i < size_; ++i) {
    const Member& member = members_[i];
    const int wanted = member.socket ? (member.held ? 0 : POLLIN) | (member.socket->sending() ? POLLOUT : 0) : 0;
    events_[i] = {wanted ? member.socket->descriptor() : -1, static_cast<short>(wanted)};
  }
  const int milliseconds = block ? static_cast<int>(tickPeriod_.count()) : 0;
  if (poll(events_.data(), events_.size(), milliseconds) < 0 && errno != EINTR) {
    throw Error(Error::kSystem, "cannot wait for its sockets: ", describeErrno());
  }
  return events_.back().revents == 0;
}

}  // namespace hushring::aggregator
