// One listening port, shared by all of an interface's listeners. It reads each new socket's opening bytes and hands the
// socket to the listener that they name. Strangers get a bounded share of descriptors and none of anyone's time.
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
  // Called under the reactor's lock. What one of the first two throws comes back to it through onFailure.
  class Client {
   public:
    virtual void onHandshake(std::unique_ptr<Socket> socket, ConstBytes message) = 0;
    virtual void onJoin(std::unique_ptr<Socket> socket, unsigned number, Bytes join) = 0;
    virtual void onTick(Milliseconds elapsed) = 0;
    // It must remove itself.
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

  // `summon` is called for each id with this prefix, and may add a client for it.
  void addFamily(const ListenerPrefix& prefix, std::function<void(const ListenerId&)> summon);
  void removeFamily(const ListenerPrefix& prefix) noexcept;

  // Listeners with this prefix are to come, so a probe finds them and an early caller is no stranger.
  void announce(const ListenerPrefix& prefix);
  void withdraw(const ListenerPrefix& prefix) noexcept;

  static void refuse(Socket& socket, Verdict verdict) noexcept;

 private:
  // A socket whose opening is not yet whole.
  struct Newcomer {
    Newcomer();
    ~Newcomer();

    std::unique_ptr<Socket> socket;
    std::array<uint8_t, Preamble::kBytes + std::max(kHandshakeMessageBytes, kJoinBytes)> bytes{};
    size_t received = 0;
    Milliseconds age{};
    std::optional<Reactor::Watch> watch;
  };
  using Newcomers = std::list<Newcomer>;

  void acceptSome();
  void listenTo(Newcomers::iterator newcomer);
  std::optional<Preamble> readOpening(Newcomer& newcomer);
  void route(Newcomer& newcomer, const Preamble& preamble);
  bool crowded() const;
  void evict();
  void dismiss(Newcomers::iterator stranger);
  void tick(Milliseconds elapsed);

  Reactor& reactor_;
  Milliseconds timeout_;
  bool wellKnown_;  // ranks knock at such a port for communicators that are yet to be made
  ListeningSocket socket_;
  std::map<ListenerId, Client*> clients_;
  std::map<ListenerPrefix, std::function<void(const ListenerId&)>> families_;
  std::set<ListenerPrefix> announced_;
  Newcomers newcomers_;  // oldest first
  std::optional<Reactor::Watch> watch_;
};

}  // namespace hushring
