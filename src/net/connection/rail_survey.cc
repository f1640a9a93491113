#include "net/connection/rail_survey.h"

#include <algorithm>

#include "base/log.h"

namespace hushring {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Milliseconds kLongestWait(3000);  // long enough to survive a lost SYN or two
constexpr int kTimeoutsRemembered = 10;     // an unreachable rail is retried after this many time-outs

}  // namespace

RailSurvey::RailSurvey(const Endpoint& endpoint, const Handle& handle, std::vector<Address> offered)
    : endpoint_(endpoint),
      primary_(handle.address),
      offered_(std::move(offered)),
      timer_(std::min(endpoint.settings.timeout / 4, kLongestWait)) {
  const Milliseconds timeout = endpoint.settings.timeout;
  for (const Address& address : offered_) {
    if (std::ranges::count(rails_, address, &Rail::offered) > 0) continue;
    Rail& rail = rails_.emplace_back(address);
    if (address.sameHost(primary_)) {
      rail.found = primary_;
      continue;
    }
    const auto lock = endpoint.reactor.lock();
    const auto known = endpoint.rails->unreachable.find({primary_.host(), address.host()});
    if (known == endpoint.rails->unreachable.end() || Clock::now() - known->second > kTimeoutsRemembered * timeout) {
      rail.search.emplace(handle.listener, timeout).add(address);
    }
  }
}

std::optional<std::vector<Address>> RailSurvey::poll() {
  const bool late = timer_.expired();
  bool settled = true;
  std::vector<Address> reachable;
  for (Rail& rail : rails_) {
    settled &= settle(rail, late);
    if (rail.found) reachable.push_back(*rail.found);
  }
  if (!settled) return std::nullopt;
  if (reachable.empty()) reachable.push_back(primary_);
  std::vector<Address> chosen;
  size_t moved = 0;
  for (const Address& address : offered_) {
    const std::optional<Address>& found = std::ranges::find(rails_, address, &Rail::offered)->found;
    chosen.push_back(found ? *found : reachable[moved++ % reachable.size()]);
  }
  return chosen;
}

bool RailSurvey::settle(Rail& rail, bool late) {
  if (!rail.search) return true;
  rail.found = rail.search->poll();
  if (!rail.found && !late && !rail.search->exhausted()) return false;
  if (!rail.found) {
    const auto lock = endpoint_.reactor.lock();
    auto& unreachable = endpoint_.rails->unreachable;
    logParts(unreachable.empty() ? LogLevel::kWarning : LogLevel::kInfo, "not striping over a rail of the peer at ",
             primary_.host(), " that does not lead to it: ", rail.search->obstacles());
    unreachable[{primary_.host(), rail.offered.host()}] = Clock::now();
  }
  rail.search.reset();
  return true;
}

}  // namespace hushring
