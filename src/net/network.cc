#include "net/network.h"

#include <sys/mman.h>

#include <cmath>

namespace hushring {
namespace {

// Eight cores seal faster than a 400 Gbit/s link carries.
constexpr unsigned kMostAutoThreads = 8;
constexpr unsigned kMostAutoSockets = 4;
constexpr double kAssumedLatencyMicroseconds = 20;

// The calling thread is one of those that work, and one core stays with the application.
unsigned helpersFor(const Settings& settings, unsigned cores) {
  return (settings.threads ? settings.threads : std::clamp(cores, 2U, kMostAutoThreads + 1) - 1) - 1;
}

}  // namespace

Network::Network(Settings settings, std::optional<JobKey> key, std::vector<Interface> interfaces, unsigned cores)
    : settings_(std::move(settings)),
      key_(std::move(key)),
      profile_(settings_.profile.empty() ? Profile() : Profile::load(settings_.profile)),
      interfaces_(std::move(interfaces)),
      crew_(helpersFor(settings_, cores)) {}

const JobKey& Network::key() const {
  if (!key_) throw Error(Error::kInternal, "this network has no key of its own");
  return *key_;
}

void Network::Unmap::operator()(uint8_t* memory) const noexcept { munmap(memory, bytes); }

Workspace& Network::hostWorkspace() {
  const std::lock_guard lock(mutex_);
  if (hostWorkspace_) return *hostWorkspace_;
  const size_t bytes = settings_.poolBytes;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw Error(Error::kSystem, "cannot map ", bytes, " bytes of staging (HUSHRING_POOL_BYTES): ", describeErrno());
  }
  hostStaging_ = {static_cast<uint8_t*>(memory), {bytes}};
  for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE}) madvise(memory, bytes, advice);
  return hostWorkspace_.emplace(Bytes(hostStaging_.get(), bytes), crew_);
}

std::shared_ptr<Acceptor> Network::acceptor(const Address& host) {
  const auto lock = reactor_.lock();
  std::weak_ptr<Acceptor>& known = acceptors_[concat(host.text(), '%', host.scope)];
  std::shared_ptr<Acceptor> open = known.lock();
  if (!open) known = open = std::make_shared<Acceptor>(reactor_, host, settings_);
  return open;
}

std::unique_ptr<Listener> Network::listen(size_t interface, const Binding& binding) {
  return std::make_unique<Listener>(endpoint(), acceptor(interfaces_.at(interface).address), binding);
}

std::unique_ptr<Connector> Network::connect(size_t interface, Handle handle, const Binding& binding) {
  if (handle.address.linkLocal()) handle.address.scope = interfaces_.at(interface).index;
  return std::make_unique<Connector>(endpoint(), handle, binding, socketsFor(interface));
}

std::unique_ptr<Sender> Network::sender(size_t interface, Session session, Workspace& workspace) const {
  return std::make_unique<Sender>(std::move(session), workspace, profile_, link(interface));
}

std::unique_ptr<Receiver> Network::receiver(size_t interface, Session session, Workspace& workspace) const {
  return std::make_unique<Receiver>(std::move(session), workspace, profile_, link(interface));
}

LinkCost Network::link(size_t interface) const {
  const unsigned megabits = interfaces_.at(interface).megabits;
  return profile_.link.value_or(LinkCost{kAssumedLatencyMicroseconds, megabits ? megabits / 8e3 : profile_.socketRate});
}

// Another socket pays when the link is faster than one socket, and there is a helper to drive it and one to seal.
unsigned Network::socketsFor(size_t interface) const {
  if (settings_.sockets) return settings_.sockets;
  const double toFillLink = std::ceil(link(interface).rate / profile_.socketRate);
  const unsigned drivable = std::clamp((crew_.helpers() + 1) / 2, 1U, kMostAutoSockets);
  return static_cast<unsigned>(std::clamp<double>(toFillLink, 1, drivable));
}

}  // namespace hushring
