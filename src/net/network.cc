#include "net/network.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "base/stats.h"
#include "net/channel/stream_receiver.h"
#include "net/channel/stream_sender.h"
#include "net/channel/verbs_receiver.h"
#include "net/channel/verbs_sender.h"
#include "net/transport/discovery.h"
#include "net/transport/tcp/routing.h"

namespace hushring {
namespace {

// A core without VAES seals 2 to 4 GB/s, and the pool also copies for the sockets and serves every rank of the process.
// A helper that is not needed sleeps.
constexpr unsigned kMostAutoThreads = 32;
constexpr unsigned kMostAutoSockets = 4;
constexpr double kAssumedLatencyMicroseconds = 20;

// The size of the thread pool. The calling thread works too, and one core is left to the application.
unsigned helpersFor(const Settings& settings, unsigned cores) {
  return (settings.threads ? settings.threads : std::clamp(cores, 2U, kMostAutoThreads + 1) - 1) - 1;
}

bool speedIsKnown(const Profile& profile, const Rails& rails) { return profile.link || rails.nic(0).megabits > 0; }

Transport chooseTransport(const Settings& settings, std::vector<Interface> interfaces) {
  return Transport::choose(settings, std::move(interfaces), Transport::Machine::fromEnvironment());
}

void attach(Session& session, const Workspace& workspace, Exposure exposure) {
  try {
    if (exposure == Exposure::kExposed && workspace.host.exposure() != exposure) {
      throw Error(Error::kInternal, "private staging cannot serve a fabric");
    }
    for (const DataSocket& socket : session.sockets) {
      socket.stream->attach(workspace.pool.memory());
      if (workspace.devicePool) socket.stream->attachDevice(workspace.devicePool->staging);
    }
    if (session.verbs) {
      session.verbs->queuePairs->admit(workspace.pool.memory());
      if (workspace.devicePool) session.verbs->queuePairs->admitDevice(workspace.devicePool->staging);
    }
  } catch (const Error& error) {
    throw session.control->fail(error);
  }
}

}  // namespace

Network::Network(const Settings& settings, std::optional<JobKey> key, std::vector<Interface> interfaces, unsigned cores,
                 Striping striping)
    : Network(settings, std::move(key), chooseTransport(settings, std::move(interfaces)), cores, striping) {}

Network::Network(Settings settings, std::optional<JobKey> key, Transport transport, unsigned cores, Striping striping)
    : settings_(std::move(settings)),
      key_(std::move(key)),
      profile_(settings_.profile.empty() ? Profile() : Profile::load(settings_.profile)),
      helpers_(helpersFor(settings_, cores)),
      transport_(std::move(transport)) {
  if (striping == Striping::kOn) {
    const bool named = transport_.fabric || interfacesAreNamed();
    rails_.push_back(stripe(interfaces().at(railsAmong(interfaces(), named)[0]), named));
  } else {
    for (size_t nic = 0; nic < interfaces().size(); ++nic) {
      const Interface& only = interfaces()[nic];
      rails_.push_back({transport_, only, {only}, {nic}, [this](const Address& host) { return acceptor(host); }});
    }
  }
  setStatsLabel("transport", transportName(transport_.accepted));
  threadPool();
}

Rails Network::stripe(const Interface& primary, bool named) {
  Rails rails{transport_, primary, {}, {}, [this](const Address& host) { return acceptor(host); }};
  if (!transport_.fabric) {
    rails.nics = railsBeside(primary, interfaces(), named);
    return rails;
  }
  rails.fabricNics = railsAmong(interfaces(), true);
  for (const size_t nic : rails.fabricNics) rails.nics.emplace_back(interfaces()[nic]).address = primary.address;
  return rails;
}

size_t Network::railsFrom(const Interface& primary, bool named) {
  const std::lock_guard lock(railsMutex_);
  const std::string key = concat(primary.address.host(), '%', primary.index, named ? " named" : "");
  if (const auto known = railsByPrimary_.find(key); known != railsByPrimary_.end()) return known->second;
  Rails& fresh = rails_.emplace_back(stripe(primary, named));
  if (!named) fresh.acceptor = [this, every = everyAddress()](const Address&) { return acceptor(every); };
  return railsByPrimary_[key] = rails_.size() - 1;
}

const Rails& Network::rails(size_t interface) const {
  const std::lock_guard lock(railsMutex_);
  return rails_.at(interface);
}

std::string Network::describeTransport() const {
  const std::lock_guard lock(railsMutex_);
  std::string names;
  for (const Rails& each : rails_) {
    for (unsigned rail = 0; rail < each.count(); ++rail) {
      const Interface& nic = each.nic(rail);
      names += concat(names.empty() ? ""
                      : rail        ? "+"
                                    : " ",
                      nic.name, transport_.fabric ? "" : '=' + nic.address.host());
    }
  }
  return concat(transportName(transport_.accepted), " (", names, transport_.reason.empty() ? "" : "; ",
                transport_.reason, ')');
}

const JobKey& Network::key() const {
  if (!key_) throw Error(Error::kInternal, "this network has no key of its own");
  return *key_;
}

NumaNode Network::nodeOf(size_t interface) const {
  if (interfaces().empty()) return {};
  const Rails& used = rails(interface);
  for (unsigned rail = 1; rail < used.count(); ++rail) {
    if (used.nic(rail).numa.number != used.nic(0).numa.number) return {};
  }
  return used.nic(0).numa;
}

Network::NumaResources& Network::resourcesOn(const NumaNode& node) {
  if (const auto known = byNumaNode_.find(node.number); known != byNumaNode_.end()) return known->second;
  const NumaScope near(node);
  return byNumaNode_.try_emplace(node.number, helpers_).first->second;
}

ThreadPool& Network::threadPool(size_t interface) {
  const std::lock_guard lock(mutex_);
  return resourcesOn(nodeOf(interface)).threadPool;
}

Workspace& Network::hostWorkspace(size_t interface) {
  const std::lock_guard lock(mutex_);
  const NumaNode node = nodeOf(interface);
  NumaResources& near = resourcesOn(node);
  if (near.workspace) return *near.workspace;
  const size_t bytes = settings_.poolBytes;
  near.staging = mapPages(bytes, "staging (HUSHRING_POOL_BYTES)");
  const Bytes staging = bytesOf(near.staging).first(bytes);
  madvise(staging.data(), bytes, MADV_HUGEPAGE);
  node.preferFor(staging);
  return near.workspace.emplace(staging, near.threadPool, nullptr, exposure());
}

std::shared_ptr<Acceptor> Network::acceptor(const Address& host) {
  const auto lock = reactor_.lock();
  std::weak_ptr<Acceptor>& known = acceptors_[concat(host.text(), '%', host.scope)];
  std::shared_ptr<Acceptor> open = known.lock();
  if (!open) known = open = std::make_shared<Acceptor>(reactor_, host, settings_);
  return open;
}

std::unique_ptr<Listener> Network::listen(size_t interface, const Binding& binding) {
  auto listener = std::make_unique<Listener>(endpoint(interface), acceptor(rails(interface).primary.address), binding);
  if (transport_.accepted == kInnerPlugin) listener->openAhead(socketsFor(interface));
  return listener;
}

std::unique_ptr<Connector> Network::connect(size_t interface, Handle handle, const Binding& binding) {
  if (handle.address.linkLocal()) handle.address.scope = rails(interface).primary.index;
  return std::make_unique<Connector>(endpoint(interface), handle, binding, socketsFor(interface));
}

std::unique_ptr<Sender> Network::sender(size_t interface, Session session, Workspace& workspace) const {
  const Workspace::Reservation reservation = workspace.reserve();
  attach(session, *reservation, exposure());
  LinkCost cost = link(interface);
  if (!speedIsKnown(profile_, rails(interface))) cost.rate = profile_.socketRate * socketsFor(interface);
  if (session.verbs) return std::make_unique<VerbsSender>(std::move(session), *reservation, profile_, cost);
  return std::make_unique<StreamSender>(std::move(session), *reservation, profile_, cost);
}

std::unique_ptr<Receiver> Network::receiver(size_t interface, Session session, Workspace& workspace) const {
  const Workspace::Reservation reservation = workspace.reserve();
  attach(session, *reservation, exposure());
  if (session.verbs)
    return std::make_unique<VerbsReceiver>(std::move(session), *reservation, profile_, link(interface));
  return std::make_unique<StreamReceiver>(std::move(session), *reservation, profile_, link(interface));
}

LinkCost Network::link(size_t interface) const {
  const Rails& used = rails(interface);
  const double each = used.nic(0).megabits ? used.nic(0).megabits / 8e3 : profile_.socketRate;
  return profile_.link.value_or(LinkCost{kAssumedLatencyMicroseconds, each * used.count()});
}

// Another socket pays when the link is faster than one socket, and there is a helper to drive it and one to seal. Links
// that do not tell their speed, such as a cloud's, mostly are.
unsigned Network::socketsFor(size_t interface) const {
  if (settings_.sockets) return settings_.sockets;
  const unsigned count = rails(interface).count();
  const double toFillLink = speedIsKnown(profile_, rails(interface))
                                ? std::ceil(link(interface).rate / count / profile_.socketRate)
                                : kMaxSockets;
  const unsigned drivable = std::clamp((helpers_ + 1) / 2 / count, 1U, kMostAutoSockets);
  const bool hasFabricSockets =
      transport_.accepted & (kUcx | kInnerPlugin);  // verbs needs sockets only to fall back on
  const unsigned each = hasFabricSockets ? transport_.fabric->socketsPerRail()
                                         : static_cast<unsigned>(std::clamp<double>(toFillLink, 1, drivable));
  return count * std::min(each, kMaxSockets / count);
}

}  // namespace hushring
