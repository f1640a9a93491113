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
  // `cores` is how many this rank may use. The key is for listen and connect; a group brings its own.
  Network(Settings settings, std::optional<JobKey> key, std::vector<Interface> interfaces, unsigned cores);

  const JobKey& key() const;
  const Settings& settings() const { return settings_; }
  const Profile& profile() const { return profile_; }
  const std::vector<Interface>& interfaces() const { return interfaces_; }
  Crew& crew() { return crew_; }
  Reactor& reactor() { return reactor_; }
  // For connections without a device engine.
  Workspace& hostWorkspace();

  // Whoever lets go of it last must hold the reactor's lock.
  std::shared_ptr<Acceptor> acceptor(const Address& host);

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

  Endpoint endpoint() { return {settings_, key(), reactor_}; }

  const Settings settings_;
  const std::optional<JobKey> key_;
  const Profile profile_;
  const std::vector<Interface> interfaces_;
  Crew crew_;
  Reactor reactor_;

  // A port is open only while someone listens. Under the reactor's lock.
  std::map<std::string, std::weak_ptr<Acceptor>> acceptors_;

  std::mutex mutex_;
  std::unique_ptr<uint8_t, Unmap> hostStaging_;
  std::optional<Workspace> hostWorkspace_;
};

}  // namespace hushring
