// A process's side of the network: its key, interfaces, threads and host staging. The fronts start here.
#pragma once

#include "net/connector.h"
#include "net/listener.h"
#include "net/receiver.h"
#include "net/sender.h"
#include "net/tcp/interfaces.h"

namespace hushring {

// It must outlive all that it makes. Safe from any thread.
class Network {
 public:
  // `cores` is how many this rank may use.
  Network(Settings settings, const JobKey& key, std::vector<Interface> interfaces, unsigned cores);

  const JobKey& key() const { return key_; }
  const std::vector<Interface>& interfaces() const { return interfaces_; }
  Crew& crew() { return crew_; }
  // For connections without a device engine.
  Workspace& hostWorkspace();

  std::unique_ptr<Listener> listen(size_t interface, const Binding& binding);
  std::unique_ptr<Connector> connect(size_t interface, Handle handle, const Binding& binding);

  std::unique_ptr<Sender> sender(size_t interface, Session session, Workspace& workspace) const;
  std::unique_ptr<Receiver> receiver(size_t interface, Session session, Workspace& workspace) const;

  LinkCost link(size_t interface) const;
  unsigned socketsFor(size_t interface) const;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(uint8_t* memory) const noexcept;
  };

  Endpoint endpoint() { return {settings_, key_, reactor_}; }

  const Settings settings_;
  const JobKey key_;
  const Profile profile_;
  const std::vector<Interface> interfaces_;
  Crew crew_;
  Reactor reactor_;

  // A port is open only while someone listens. Under the reactor's lock.
  std::vector<std::weak_ptr<Acceptor>> acceptors_;

  std::mutex mutex_;
  std::unique_ptr<uint8_t, Unmap> hostStaging_;
  std::optional<Workspace> hostWorkspace_;
};

}  // namespace hushring
