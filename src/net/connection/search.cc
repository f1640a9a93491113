#include "net/connection/search.h"

#include <algorithm>
#include <functional>
#include <thread>

#include "base/awake_timer.h"
#include "net/connection/control.h"
#include "net/transport/tcp/interfaces.h"
#include "net/transport/tcp/routing.h"

namespace hushring {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongestHeadStart = 250ms;  // that of an address over the next, as in RFC 8305
constexpr auto kPollPeriod = 1ms;

// Polls the search until it succeeds or times out. `refresh` adds addresses, and returns the reason if it has none.
Address complete(Search& search, const std::string& goal, Milliseconds timeout,
                 const std::function<std::string()>& refresh) {
  std::string failure = refresh();
  AwakeTimer timer(stepLimit(timeout)), fresh(redialPeriod(timeout));
  for (;; std::this_thread::sleep_for(kPollPeriod)) {
    if (const std::optional<Address> found = search.poll()) return *found;
    if (timer.expired()) break;
    if (!fresh.expired()) continue;
    failure = refresh();
    fresh.restart();
  }
  const std::string obstacles = search.obstacles();
  throw Error(Error::kRemote, "cannot connect to ", goal, ": unreachable for ", describeTimeout(timeout), ": ",
              obstacles.empty() ? failure : obstacles);
}

}  // namespace

Search::Search(const std::optional<ListenerId>& listener, Milliseconds timeout)
    : listener_(listener), timeout_(timeout) {}

void Search::add(const Address& address) {
  for (const Address& each : onEachLink(address)) {
    const auto known = [&](const Trial& trial) { return trial.dialer.address() == each; };
    if (std::ranges::none_of(trials_, known)) trials_.emplace_back(each, timeout_);
  }
}

std::optional<Address> Search::poll() {
  const Milliseconds headStart = std::min<Milliseconds>(kLongestHeadStart, redialPeriod(timeout_) / 2);
  Clock::time_point oldestFailure = Clock::time_point::max();
  for (Trial& trial : trials_) {
    if (!trial.begun) trial.begun = Clock::now();
    if (!trial.succeeded) advance(trial);
    // A listener that has just started may now be up at the preferred addresses too, so those get one more try.
    if (trial.succeeded) {
      const bool best = oldestFailure >= *trial.succeeded || Clock::now() - *trial.succeeded >= headStart;
      return best ? std::optional(trial.dialer.address()) : std::nullopt;
    }
    if (!trial.failed && Clock::now() - *trial.begun < headStart) break;
    oldestFailure = std::min(oldestFailure, trial.failed.value_or(*trial.begun));
  }
  return std::nullopt;
}

void Search::advance(Trial& trial) const {
  const auto fail = [&](std::string why) {
    trial.obstacle = std::move(why);
    trial.failed = Clock::now();
    trial.probe.reset();
  };
  // The reason outlasts the next probe, which may be unanswered only because the search ends.
  const auto refused = [&](std::string why) {
    fail(std::move(why));
    trial.refused = true;
  };
  // A probe or its answer that is lost would come again only after TCP's back-off.
  const bool asks = !trial.probe || Clock::now() - trial.asked >= timeout_ / 2;
  std::unique_ptr<Socket> fresh = asks ? trial.dialer.poll() : nullptr;
  if (const int failure = trial.dialer.takeFailure()) fail(describeErrno(failure));
  if (fresh && !listener_) {
    abandon(std::move(fresh));
    trial.succeeded = Clock::now();
  }
  try {
    if (fresh && listener_) {
      std::array<uint8_t, Preamble::kBytes> question{};
      Preamble{*listener_, Preamble::kProbe}.encode(question);
      trial.probe = std::move(fresh);
      trial.asked = Clock::now();
      trial.answerBytes = 0;
      if (!trial.refused) trial.obstacle = "it accepts a connection and does not answer, and may be frozen";
      trial.probe->write(ConstBytes(question));
    }
    if (!trial.probe) return;
    trial.answerBytes += trial.probe->read(Bytes(trial.answer).subspan(trial.answerBytes));
    if (trial.answerBytes == 0) return;
    const auto verdict = static_cast<Verdict>(trial.answer[0]);
    if (verdict == Verdict::kOtherVersion) {
      if (trial.answerBytes == trial.answer.size()) refused(VersionAnswer::explain(trial.answer));
      return;
    }
    if (verdict != Verdict::kContinue) return fail("what listens there does not expect this connection");
    trial.succeeded = Clock::now();
  } catch (const Error& error) {
    refused(concat("it hung up: ", error.what(), noteOnHangUp()));
  }
}

bool Search::exhausted() const {
  return std::ranges::all_of(trials_, [](const Trial& trial) { return trial.failed && !trial.succeeded; });
}

std::string Search::obstacles() const {
  std::string text;
  for (const Trial& trial : trials_) {
    text += concat(text.empty() ? "" : ", ", trial.dialer.address().text(), " (", trial.obstacle, ')');
  }
  return text;
}

std::vector<Address> onEachLink(const Address& address) {
  if (!address.linkLocal()) return {address};
  std::vector<Address> scoped;
  for (const Interface& each : systemAddresses()) {
    const Address there{true, address.ip, address.port, each.index};
    if (!each.address.linkLocal() || std::ranges::count(scoped, there) > 0) continue;
    scoped.insert(there == address ? scoped.begin() : scoped.end(), there);
  }
  return scoped.empty() ? std::vector{address} : scoped;
}

Address findListener(const HostAndPort& where, const std::optional<ListenerId>& listener, Milliseconds timeout) {
  Search search(listener, timeout);
  const std::optional<Address> literal = literalAddress(where);
  return complete(search, literal ? literal->text() : concat(printable(where.host), ':', where.port), timeout, [&] {
    Resolution found = lookUp(where);
    std::ranges::stable_partition(found.addresses, [](const Address& each) { return !each.ipv6; });
    for (const Address& each : found.addresses) search.add(each);
    return found.failure;
  });
}

Address findListener(const std::vector<Address>& addresses, const ListenerId& listener, Milliseconds timeout) {
  Search search(listener, timeout);
  return complete(search, "any of its addresses", timeout, [&] {
    for (const Address& each : addresses) search.add(each);
    return "it has none";
  });
}

}  // namespace hushring
