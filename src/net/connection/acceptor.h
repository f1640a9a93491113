// One listening port, shared by all of an interface's listeners. It reads each new socket's opening bytes and hands the
// socket to the listener that they name. Strangers can hold only a bounded number of descriptors, and block nobody.
#pragma once

#include <list>
#include <map>
#include <set>

#include "base/error.h"
#include "net/connection/reactor.h"
#include "net/connection/wire.h"
#include "net/transport/tcp/socket.h"

namespace hushring {

class Acceptor {
 public:
  // Called under the reactor's lock. An exception from onHandshake or onJoin is passed to onFailure.
  class Client {
   public:
    virtual void onHandshake(std::unique_ptr<Socket> socket, ConstBytes message) = 0;
    virtual void onJoin(std::unique_ptr<Socket> socket, unsigned number, Bytes join) = 0;
    virtual void onTick(Milliseconds elapsed) = 0;
    // The client must call remove() from here.
    virtual void onFailure(const Error& error) = 0;

   protected:
    ~Client() = default;
  };

  // Listens on the port of `host` if it has one, else within the settings' range.
  Acceptor(Reactor& reactor, const Address& host, const Settings& settings);
  ~Acceptor();

  const Address& address() const { return socket_.address(); }

  void add(const ListenerId& id, Client& client);
  void remove(const ListenerId& id) noexcept;

  // `createOnDemand` is called for each id with this prefix, and may add a client for it.
  void addFamily(const ListenerPrefix& prefix, std::function<void(const ListenerId&)> createOnDemand);
  void removeFamily(const ListenerPrefix& prefix) noexcept;

  // Declares that listeners with this prefix will be added, so that a probe succeeds and an early peer is no stranger.
  void announce(const ListenerPrefix& prefix);
  void withdraw(const ListenerPrefix& prefix) noexcept;

  static void refuse(Socket& socket, Verdict verdict) noexcept;

 private:
  // An accepted socket whose opening bytes have not all arrived.
  struct PendingSocket {
    PendingSocket();
    ~PendingSocket();

    std::unique_ptr<Socket> socket;
    std::array<uint8_t, Preamble::kBytes + std::max(kHandshakeMessageBytes, kJoinBytes)> bytes{};
    size_t received = 0;
    Milliseconds age{};
    std::optional<Reactor::Watch> watch;
  };
  using PendingSockets = std::list<PendingSocket>;

  void acceptSome();
  void readPending(PendingSockets::iterator pending);
  std::optional<Preamble> readOpening(PendingSocket& pending);
  void answerOtherVersion(PendingSocket& pending, uint16_t version);
  void route(PendingSocket& pending, const Preamble& preamble);
  bool overLimit() const;
  void evict();
  void dropStranger(PendingSockets::iterator stranger);
  void tick(Milliseconds elapsed);

  Reactor& reactor_;
  Milliseconds timeout_;
  bool wellKnown_;  // a fixed port, which ranks may dial before their communicator exists here
  bool warnedOfVersion_ = false;
  ListeningSocket socket_;
  std::map<ListenerId, Client*> clients_;
  std::map<ListenerPrefix, std::function<void(const ListenerId&)>> families_;
  std::set<ListenerPrefix> announced_;
  PendingSockets pendingSockets_;  // oldest first
  std::optional<Reactor::Watch> watch_;
};

}  // namespace hushring
