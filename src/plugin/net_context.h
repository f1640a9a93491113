// The connections of one NCCL communicator, while they are being made. Before ABI 11 all communicators share one.
#pragma once

#include <list>

#include "nccl/buffers.h"
#include "nccl/node_engine.h"
#include "nccl/quirks.h"
#include "plugin/collnet/leader.h"
#include "plugin/process.h"

namespace hushring::plugin {

// What NCCL knows as a sendComm or a recvComm. It may outlive its communicator.
struct Connection {
  std::unique_ptr<Channel> channel;
  const nccl::Gpu* gpu;
  // For its workers.
  uint64_t commId;
  size_t interface;
  double rate;
  bool marksPolledReceives;
  nccl::HostLl128Buffer hostLl128{};
};

// Its destructor frees the listeners and connectors that NCCL abandons in an abort.
class NetContext {
 public:
  struct Listening {
    NetContext& owner;
    size_t interface;
    std::unique_ptr<Listener> listener;
    std::optional<Error> error;              // why there is none
    std::unique_ptr<Connection> connection;  // while it is being set up
  };
  // Listening's counterpart under CollNet: NCCL's listenComm for a group.
  struct CollListener {
    NetContext& owner;
    std::optional<PendingGroup> pending;
    std::optional<Error> error;

    // Throws the error from listen, if there was one, or if the group has already been taken.
    PendingGroup take();
  };

  // As in Process, a set-up error is kept, and thrown by the calls below.
  NetContext(Process& process, uint64_t id);

  // Both write a handle even if this rank cannot listen, so that its peers hear of it. The error comes at the next
  // step.
  Listening& listen(int device, Handle::Encoded& handle);
  CollListener& listenCollNet(int device, Member::Encoded& handle);
  void close(Listening& listening);
  void close(CollListener& collListener);
  // Both return null until the connection is up. That includes an inner plugin's connection, since NCCL's progress
  // thread, which makes the first transfer, must not wait for CUDA.
  std::unique_ptr<Connection> connect(int device, const Handle::Encoded& encoded);
  std::unique_ptr<Connection> accept(Listening& listening);

  bool inherited() const { return mark_.inherited(); }
  bool outlivesFinalize() const { return nccl::quirksOf(process_.release()).finalizesSharedContexts; }

 private:
  struct Connecting {
    void shakeHands() noexcept;

    std::unique_ptr<Connector> connector;  // until it has given one of the next two
    std::optional<Session> session;
    std::optional<Error> error;
    std::unique_ptr<Connection> connection;  // while it is being set up
  };

  std::unique_ptr<Connection> connectionOf(std::unique_ptr<Channel> channel, size_t interface);
  // In GB/s, or 0 if the interface does not say.
  double rateOf(size_t interface);
  void finishHandshakes();
  Network& network();
  // May pin more staging memory, so it must not be called on NCCL's progress thread.
  Workspace& workspace(size_t interface);
  size_t interfaceOf(int device) const;

  Process& process_;
  const Binding binding_;
  const ForkMark mark_;
  const nccl::Gpu* gpu_ = nullptr;
  bool marksPolledReceives_ = false;
  std::optional<Error> error_;
  std::optional<nccl::NodeEngine> nodeEngine_;

  std::mutex mutex_;
  std::list<Listening> listeners_;
  std::list<CollListener> collListeners_;
  std::map<ListenerId, Connecting> connectors_;  // not in NCCL's handle, which came off the network
  std::optional<Reactor::Watch> timer_;
};

}  // namespace hushring::plugin
