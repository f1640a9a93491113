// A process's side of the network: its key, transport, threads and host staging. The plugin and the C API start here.
#pragma once

#include <deque>

#include "base/pages.h"
#include "net/channel/receiver.h"
#include "net/channel/sender.h"
#include "net/connection/connector.h"
#include "net/connection/listener.h"
#include "net/transport/transport.h"

namespace hushring {

// It must outlive all that it makes. Safe from any thread.
class Network {
 public:
  // NCCL spreads its connections over the NICs itself. With kOn an `interface` is a set of rails: 0 is the default.
  enum class Striping { kOff, kOn };

  // `cores` is how many this rank may use. The key is for listen and connect; a group brings its own.
  Network(Settings settings, std::optional<JobKey> key, Transport transport, unsigned cores,
          Striping striping = Striping::kOff);
  // Chooses the transport by the settings and the environment.
  Network(const Settings& settings, std::optional<JobKey> key, std::vector<Interface> interfaces, unsigned cores,
          Striping striping = Striping::kOff);

  const JobKey& key() const;
  const Settings& settings() const { return settings_; }
  const Transport& transport() const { return transport_; }
  const Profile& profile() const { return profile_; }
  const std::vector<Interface>& interfaces() const { return transport_.nics; }
  const Rails& rails(size_t interface) const;
  // Returns the `interface` index for connections whose handshake uses `primary`. Unless the user has named interfaces,
  // its port listens on every address, so that a rank can still put another address in its handle.
  size_t railsFrom(const Interface& primary, bool named);
  // For the log.
  std::string describeTransport() const;
  Reactor& reactor() { return reactor_; }
  // These two are on the interface's NUMA node. The workspace is for connections without a device engine.
  ThreadPool& threadPool(size_t interface = 0);
  Workspace& hostWorkspace(size_t interface = 0);
  // Whether a NIC can write to the staging while an engine works on it. Over verbs it fills only what is posted.
  Exposure exposure() const {
    return transport_.accepted & (kUcx | kInnerPlugin) ? Exposure::kExposed : Exposure::kPrivate;
  }

  // The last reference must be dropped under the reactor's lock.
  std::shared_ptr<Acceptor> acceptor(const Address& host);

  // From now on listen() and connect() wait for a frozen peer whose machine answers, as NCCL's own networks do.
  void serveNccl() { underNccl_ = true; }
  std::unique_ptr<Listener> listen(size_t interface, const Binding& binding);
  std::unique_ptr<Connector> connect(size_t interface, Handle handle, const Binding& binding);

  std::unique_ptr<Sender> sender(size_t interface, Session session, Workspace& workspace) const;
  std::unique_ptr<Receiver> receiver(size_t interface, Session session, Workspace& workspace) const;

  LinkCost link(size_t interface) const;
  unsigned socketsFor(size_t interface) const;

 private:
  // What is kept for each NUMA node.
  struct NumaResources {
    explicit NumaResources(unsigned helpers) : threadPool(helpers) {}

    ThreadPool threadPool;
    Pages staging;
    std::optional<Workspace> workspace;
  };

  Endpoint endpoint(size_t interface) { return {settings_, key(), reactor_, false, &rails(interface), underNccl_}; }
  Rails stripe(const Interface& primary, bool named);
  NumaNode nodeOf(size_t interface) const;
  NumaResources& resourcesOn(const NumaNode& node);

  const Settings settings_;
  const std::optional<JobKey> key_;
  const Profile profile_;
  const unsigned helpers_;
  bool underNccl_ = false;

  std::mutex mutex_;
  std::map<int, NumaResources> byNumaNode_;  // they outlive the transport, which registers their staging
  Transport transport_;
  mutable std::mutex railsMutex_;
  std::deque<Rails> rails_;
  std::map<std::string, size_t> railsByPrimary_;
  Reactor reactor_;

  // A port is open only while someone listens. Under the reactor's lock.
  std::map<std::string, std::weak_ptr<Acceptor>> acceptors_;
};

}  // namespace hushring
