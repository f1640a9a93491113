#include "plugin/communicator.h"

namespace hushring::plugin {

Communicator::Communicator(Process& process, uint64_t id) : process_(process), binding_{.communicator = id} {
  try {
    gpu_ = process.currentGpu();
    workspace_ = &process.workspace(gpu_);
  } catch (...) {
    error_ = currentError();
  }
}

Network& Communicator::networkFor(int device) {
  if (error_) throw Error(*error_);
  Network& network = process_.network();
  if (device < 0 || static_cast<size_t>(device) >= network.interfaces().size()) {
    throw Error(Error::kUsage, "there is no network device ", device, "; there are ", network.interfaces().size());
  }
  return network;
}

Communicator::Listening& Communicator::listen(int device) {
  std::unique_ptr<Listener> listener = networkFor(device).listen(device, binding_);
  const std::lock_guard lock(mutex_);
  return listeners_.emplace_back(Listening{*this, static_cast<size_t>(device), std::move(listener)});
}

void Communicator::close(Listening& listening) {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  listeners_.remove_if([&](const Listening& each) { return &each == &listening; });
}

std::unique_ptr<Connection> Communicator::connect(int device, const Handle::Encoded& encoded) {
  Network& network = networkFor(device);
  const Handle handle = Handle::decode(encoded);
  const std::lock_guard lock(mutex_);
  // Out of the table while it runs, so that its end, good or bad, forgets it.
  auto pending = connectors_.extract(handle.listener);
  std::unique_ptr<Connector> connector =
      pending ? std::move(pending.mapped()) : network.connect(device, handle, binding_);
  if (std::optional<Session> session = connector->poll()) {
    return std::make_unique<Connection>(Connection{network.sender(device, std::move(*session), *workspace_), gpu_});
  }
  connectors_.emplace(handle.listener, std::move(connector));
  return nullptr;
}

std::unique_ptr<Connection> Communicator::accept(Listening& listening) {
  Network& network = process_.network();
  std::optional<Session> session = listening.listener->poll();
  if (!session) return nullptr;
  return std::make_unique<Connection>(
      Connection{network.receiver(listening.device, std::move(*session), *workspace_), gpu_});
}

}  // namespace hushring::plugin
