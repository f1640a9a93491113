#include "cli/doctor/trial.h"

#include <deque>
#include <thread>

#include "base/awake_timer.h"

namespace hushring::cli {
namespace {

constexpr size_t kMaxNics = 64;
constexpr size_t kMessageBytes = 128 << 10;

// What the doctors tell each other in clear: first this, and then their Progress until nothing is pending.
struct Nics {
  struct Nic {
    std::array<char, 32> name{};
    Handle::Encoded handle{};
  };

  uint8_t count = 0;
  std::array<Nic, kMaxNics> each{};
};

enum class State : uint8_t { kPending, kDone, kFailed };

struct Progress {
  std::array<State, kMaxNics> sending{}, receiving{};  // by the receiving NIC
};

// One end of one connection.
class End {
 public:
  End(Network& network, Workspace& workspace, size_t nic)
      : network_(network), workspace_(workspace), nic_(nic), listener_(network.listen(nic, {})) {}
  End(Network& network, Workspace& workspace, size_t nic, const Handle& peer)
      : network_(network), workspace_(workspace), nic_(nic), connector_(network.connect(nic, peer, {})) {}

  const Handle& handle() const { return listener_->handle(); }
  const std::string& failure() const { return failure_; }

  State advance(bool outOfTime) {
    if (state_ != State::kPending) return state_;
    try {
      if (connect() && transfer()) {
        state_ = State::kDone;
      } else if (outOfTime) {
        throw Error(Error::kRemote, channel_ ? "the handshake passed, but a long message did not; compare the MTUs"
                                             : "no handshake within HUSHRING_TIMEOUT");
      }
    } catch (const Error& error) {
      failure_ = error.what();
      state_ = State::kFailed;
    }
    return state_;
  }

 private:
  bool connect() {
    if (std::optional<Session> session = channel_ ? std::nullopt : listener_ ? listener_->poll() : connector_->poll()) {
      if (listener_)
        channel_ = network_.receiver(nic_, std::move(*session), workspace_);
      else
        channel_ = network_.sender(nic_, std::move(*session), workspace_);
    }
    return channel_ && channel_->setUp();
  }

  bool transfer() {
    static constexpr Region kHost{};
    if (!request_) request_ = channel_->post(kHost, message_.data(), message_.size(), 0);
    return request_ && channel_->test(*request_).has_value();
  }

  Network& network_;
  Workspace& workspace_;
  size_t nic_;
  std::vector<uint8_t> message_ = std::vector<uint8_t>(kMessageBytes);
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Connector> connector_;
  std::unique_ptr<Channel> channel_;
  Channel::Request* request_ = nullptr;
  State state_ = State::kPending;
  std::string failure_;
};

State outcome(State sending, State receiving) { return sending == State::kFailed ? State::kFailed : receiving; }

std::string describe(const Nics::Nic& nic) {
  const std::string name(nic.name.begin(), std::ranges::find(nic.name, '\0'));
  return concat(name, " at ", Handle::decode(nic.handle).address.host());
}

}  // namespace

bool tryEveryNic(Report& report, Network& network, tuning::PlainBootstrap* ranks, Workspace* gpu) {
  const auto workspace = [&](size_t nic) -> Workspace& { return gpu ? *gpu : network.hostWorkspace(nic); };
  const auto exchange = [&](const auto& ours) { return ranks ? ranks->allGather(ours)[1 - ranks->rank()] : ours; };
  const auto requireFewNics = [](size_t count) {
    if (count > kMaxNics) throw Error(Error::kUsage, "the doctor tries at most ", kMaxNics, " NICs, not ", count);
  };

  requireFewNics(network.interfaces().size());
  std::deque<End> receivers, senders;
  Nics ours;
  for (const Interface& nic : network.interfaces()) {
    Nics::Nic& entry = ours.each[ours.count];
    nic.name.copy(entry.name.data(), entry.name.size());
    entry.handle = receivers.emplace_back(network, workspace(ours.count), ours.count).handle().encode();
    ++ours.count;
  }
  const Nics theirs = exchange(ours);
  requireFewNics(theirs.count);
  for (size_t i = 0; i < theirs.count; ++i) {
    senders.emplace_back(network, workspace(i % ours.count), i % ours.count, Handle::decode(theirs.each[i].handle));
  }

  // Longer than a connector's time-out, so that the connector's more detailed error comes first.
  AwakeTimer timer(network.settings().timeout * 5 / 4);
  Progress here, there;
  for (bool pending = true; pending; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    const bool outOfTime = timer.expired();
    for (size_t i = 0; i < senders.size(); ++i) here.sending[i] = senders[i].advance(outOfTime);
    for (size_t i = 0; i < receivers.size(); ++i) here.receiving[i] = receivers[i].advance(outOfTime);
    there = exchange(here);
    pending = false;
    for (size_t i = 0; i < ours.count; ++i) pending |= outcome(there.sending[i], here.receiving[i]) == State::kPending;
    for (size_t i = 0; i < theirs.count; ++i)
      pending |= outcome(here.sending[i], there.receiving[i]) == State::kPending;
  }

  bool passed = true;
  const auto fail = [&](const std::string& what, const std::string& why) {
    passed = false;
    report.add(Health::kFailure, concat(what, ": ", why.empty() ? "see the report there" : why),
               "NCCL uses every NIC listed, so leave that one out by NCCL_SOCKET_IFNAME or NCCL_IB_HCA, or let "
               "HUSHRING_PORTS through the firewall");
  };
  for (size_t i = 0; i < theirs.count; ++i) {
    if (outcome(here.sending[i], there.receiving[i]) == State::kDone) continue;
    fail(concat("cannot send to ", ranks ? "the peer's " : "this node's own ", describe(theirs.each[i])),
         ranks || !senders[i].failure().empty() ? senders[i].failure() : receivers[i].failure());
  }
  for (size_t i = 0; ranks && i < ours.count; ++i) {
    if (outcome(there.sending[i], here.receiving[i]) == State::kDone) continue;
    fail("the peer cannot send to " + describe(ours.each[i]), receivers[i].failure());
  }
  return passed;
}

}  // namespace hushring::cli
