#include "plugin/net_context.h"

#include "nccl/broken_handle.h"
#include "nccl/device_conditions.h"

namespace hushring::plugin {
namespace {

// How often the timer polls connectors. A handshake needs up to four more polls after its listener's time-out has
// started.
constexpr int kTicksPerTimeout = 8;

}  // namespace

NetContext::NetContext(Process& process, uint64_t id) : process_(process), binding_{.communicator = id} {
  try {
    gpu_ = process.currentGpu();
    marksPolledReceives_ = gpu_ && nccl::marksPolledReceives(process.release());
  } catch (...) {
    error_ = currentError();
  }
  // Only NCCL merges topologies, and only from the release that gives communicators ids can a rank have a GPU here.
  if (id != 0 && process.release()) nodeEngine_.emplace(id, !gpu_);
}

Workspace& NetContext::workspace(size_t interface) {
  Workspace& found = process_.workspace(gpu_, interface);
  if (gpu_) found.keepRoom();
  return found;
}

Network& NetContext::network() {
  if (error_) throw Error(*error_);
  return process_.network();
}

size_t NetContext::interfaceOf(int device) const {
  mark_.requireSameProcess("communicator");
  const std::vector<Device>& devices = process_.devices();
  if (device < 0 || static_cast<size_t>(device) >= devices.size()) {
    throw Error(Error::kUsage, "there is no network device ", device, "; there are ", devices.size());
  }
  return devices[device].interface;
}

double NetContext::rateOf(size_t interface) {
  const Network& on = network();
  return on.profile().link || on.interfaces()[interface].megabits ? on.link(interface).rate : 0;
}

std::unique_ptr<Connection> NetContext::connectionOf(std::unique_ptr<Channel> channel, size_t interface) {
  return std::make_unique<Connection>(
      Connection{std::move(channel), gpu_, binding_.communicator, interface, rateOf(interface), marksPolledReceives_});
}

NetContext::Listening& NetContext::listen(int device, Handle::Encoded& handle) {
  Listening listening{*this, interfaceOf(device)};
  try {
    listening.listener = network().listen(listening.interface, binding_);
    handle = listening.listener->handle().encode();
  } catch (...) {
    nccl::writeBrokenHandle(handle, listening.error.emplace(currentError()));
  }
  const std::lock_guard lock(mutex_);
  return listeners_.emplace_back(std::move(listening));
}

NetContext::CollListener& NetContext::listenCollNet(int device, Member::Encoded& handle) {
  const size_t interface = interfaceOf(device);
  CollListener collListener{*this};
  try {
    Network& on = network();
    Identity identity{Binding::Purpose::kCollNet, "", binding_.communicator, 0, 0, on.key()};
    LocalMember local(on, interface, identity, "", on.settings().algorithm);
    handle = local.row.encode();
    collListener.pending.emplace(PendingGroup{std::move(identity), std::move(local), workspace(interface), gpu_,
                                              binding_.communicator, device, interface, rateOf(interface)});
  } catch (...) {
    nccl::writeBrokenHandle(handle, collListener.error.emplace(currentError()));
  }
  const std::lock_guard lock(mutex_);
  return collListeners_.emplace_back(std::move(collListener));
}

PendingGroup NetContext::CollListener::take() {
  if (!pending) throw error.value_or(Error(Error::kUsage, "a listener serves one group, and this one has"));
  PendingGroup taken = std::move(*pending);
  pending.reset();
  return taken;
}

void NetContext::close(Listening& listening) {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  listeners_.remove_if([&](const Listening& each) { return &each == &listening; });
}

void NetContext::close(CollListener& collListener) {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  collListeners_.remove_if([&](const CollListener& each) { return &each == &collListener; });
}

std::unique_ptr<Connection> NetContext::connect(int device, const Handle::Encoded& encoded) {
  Network& network = this->network();
  const size_t interface = interfaceOf(device);
  nccl::refuseBrokenHandle(encoded);
  const Handle handle = Handle::decode(encoded);
  // The handshake is taken out of the map while it is polled. That way it is forgotten when it succeeds or throws, and
  // other handshakes go on while an inner plugin blocks this one.
  std::unique_lock lock(mutex_);
  auto pending = connectors_.extract(handle.listener);
  lock.unlock();
  Connecting state = pending ? std::move(pending.mapped()) : Connecting{network.connect(interface, handle, binding_)};
  state.shakeHands();
  if (state.error) throw Error(*state.error);
  if (std::optional<Session> session = std::exchange(state.session, std::nullopt)) {
    state.connection = connectionOf(network.sender(interface, std::move(*session), workspace(interface)), interface);
  }
  if (state.connection && state.connection->channel->setUp()) return std::move(state.connection);
  lock.lock();
  if (!timer_) {
    timer_.emplace(network.reactor(), -1,
                   Reactor::Handlers{.onTick = [this](Milliseconds) { finishHandshakes(); },
                                     .period = network.settings().timeout / kTicksPerTimeout});
  }
  connectors_.emplace(handle.listener, std::move(state));
  return nullptr;
}

void NetContext::Connecting::shakeHands() noexcept {
  if (!connector) return;
  try {
    session = connector->poll();
  } catch (...) {
    error = currentError();
  }
  if (session || error) connector.reset();
}

// Polls the connectors from the reactor's thread. A listener gives up on a handshake that stalls, and NCCL's thread can
// block in a CUDA call between two calls to connect.
void NetContext::finishHandshakes() {
  // Only try the mutex: its holder may be waiting for the reactor's lock, which we hold.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  for (auto& [listener, state] : connectors_) state.shakeHands();
}

std::unique_ptr<Connection> NetContext::accept(Listening& listening) {
  if (listening.error) throw Error(*listening.error);
  Network& network = process_.network();
  std::unique_ptr<Connection>& connection = listening.connection;
  if (std::optional<Session> session = connection ? std::nullopt : listening.listener->poll()) {
    connection =
        connectionOf(network.receiver(listening.interface, std::move(*session), workspace(listening.interface)),
                     listening.interface);
  }
  return connection && connection->channel->setUp() ? std::move(connection) : nullptr;
}

}  // namespace hushring::plugin
