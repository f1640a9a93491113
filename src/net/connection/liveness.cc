#include "net/connection/liveness.h"

#include <algorithm>
#include <utility>

namespace hushring {
namespace {

using namespace std::chrono_literals;

constexpr Milliseconds kLongestRetransmissionPause = 120s;
// Once a link is back, the next hop may have to be resolved again, which is tried once a second.
constexpr Milliseconds kNeighbourRetry = 1s;
constexpr Milliseconds kDelayedAcknowledgement = 50ms;

// The kernel's timers may fire an eighth late.
Milliseconds withTimerSlack(Milliseconds pause) { return pause + pause / 8; }

}  // namespace

Milliseconds backOffAfter(Milliseconds outage) {
  return withTimerSlack(std::min(outage, kLongestRetransmissionPause)) + kNeighbourRetry;
}

Liveness::Liveness(const Socket& socket, Milliseconds timeout, Milliseconds probeTimeout,
                   std::optional<Milliseconds> keepAlives)
    : timeout_(timeout), probes_(Socket::probeInterval(probeTimeout)) {
  const Milliseconds gap = keepAlives ? 2 * *keepAlives + kDelayedAcknowledgement : Milliseconds::max();
  flows_.push_back({&socket, std::min(gap, betweenProbes())});
}

Milliseconds Liveness::betweenProbes() const { return withTimerSlack(probes_) + kDelayedAcknowledgement; }

void Liveness::heard() {
  sinceHeard_ = {};
  unheard_ = firstUnanswered_ = allUnanswered_ = {};
}

bool Liveness::allAnswer() const {
  return std::ranges::all_of(flows_, [](const Flow& flow) { return flow.quiet <= flow.usualGap; });
}

bool Liveness::observe(Milliseconds elapsed) {
  backOff_ -= std::min(backOff_, elapsed);
  bool oneWayOpen = false;
  for (Flow& flow : flows_) {
    const std::optional<uint32_t> segments = flow.socket->segmentsReceived();
    if (!segments) {
      flow.quiet = {};
      continue;
    }
    const bool first = &flow == flows_.data();
    oneWayOpen |= !first && *segments > 0;
    flow.quiet += elapsed;
    if (std::exchange(flow.segments, *segments) != *segments) {
      flow.quiet = {};
      allUnanswered_ = {};
      if (first) firstUnanswered_ = {};
    }
    if (flow.quiet > flow.usualGap) backOff_ = std::max(backOff_, backOffAfter(flow.quiet + elapsed));
  }
  return oneWayOpen;
}

Liveness::Verdict Liveness::tick(Milliseconds elapsed, bool waiting) {
  const bool oneWayOpen = observe(elapsed);
  sinceHeard_ += elapsed;
  // Waits that follow each other closely count as one, so that a stream of short sends finds a lost peer too.
  sinceWaiting_ = waiting ? Milliseconds() : sinceWaiting_ + elapsed;
  if (sinceWaiting_ > timeout_ / 4) {
    unheard_ = firstUnanswered_ = allUnanswered_ = {};
    return Verdict::kWait;
  }
  const Milliseconds limit = silenceLimit(timeout_);
  const bool cut = allUnanswered_.outlasts(elapsed, limit, probes_ + kNeighbourRetry) && oneWayOpen;
  const bool blocked = firstUnanswered_.outlasts(elapsed, limit, backOff_);
  const bool silent = unheard_.outlasts(elapsed, limit, backOff_);
  if (!waiting) return Verdict::kWait;
  if (cut || (blocked && !answers())) return Verdict::kUnreachable;
  return silent ? Verdict::kSilent : Verdict::kWait;
}

}  // namespace hushring
