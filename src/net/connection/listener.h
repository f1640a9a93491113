// The listening side of the handshake. It runs on the reactor, so a peer is answered however late our own caller is.
#pragma once

#include <list>

#include "base/trace.h"
#include "net/connection/acceptor.h"
#include "net/connection/session.h"

namespace hushring {

// Serves one connection.
class Listener final : private Acceptor::Client {
 public:
  // The id is random unless one is given.
  Listener(const Endpoint& endpoint, std::shared_ptr<Acceptor> acceptor, Binding binding,
           const std::optional<ListenerId>& id = std::nullopt);
  ~Listener();

  const Handle& handle() const { return handle_; }

  // Opens the fabric sockets for this many data sockets on the calling thread, and so spares the reactor, which has no
  // CUDA context. Before the handle goes out.
  void openAhead(unsigned sockets);

  // A peer that has not been heard from may just be late, so that is never an error. One that has tried and failed
  // becomes an error after the time-out, unless the real peer arrives first or is on its way.
  std::optional<Session> poll();
  // For an owner that detects dead peers by other means: disables the warning, and the error after a failed handshake.
  void waitForEver() { waitsForEver_ = true; }
  // Fails a connection that has been made and not yet collected.
  void abort(const Error& cause);
  // The peer's error message, if it has aborted such a connection.
  std::optional<std::string> peerReport();
  // The reason, if a rank of another job has been refused here.
  std::optional<std::string> otherJob();
  // True with no handshake in progress and no result, so the listener can be dropped. Under the reactor's lock.
  bool idle() const { return !concluded_ && candidates_.empty(); }

 private:
  // A handshake that we have answered. Its first message may be a replay, until every data socket has joined or,
  // over a fabric, the initiator's routes have come. Over verbs the outcome of its trial must follow those.
  struct Candidate {
    Candidate(std::unique_ptr<Socket> socket, const SessionKeys& derived)
        : control(std::move(socket)), keys(derived), data(derived.peer().sockets) {}

    std::unique_ptr<Socket> control;
    SessionKeys keys;
    std::vector<std::optional<DataSocket>> data;
    Digest firstMessageHash{};  // the hash of its first message
    Milliseconds age{};
    std::optional<Milliseconds> spokeAt;  // its age when the initiator first wrote more than the handshake
    uint32_t segments = 0;                // from the initiator's machine
    Milliseconds answeredAt{};            // its age when that number last grew
    bool warned = false;
    TraceRange trace{"handshake"};

    std::vector<std::unique_ptr<FabricSocket>> fabricSockets;
    std::unique_ptr<QueuePairs> queuePairs;
    bool inTrial = false;
    std::vector<uint8_t> routes;
    size_t routeBytes = 0;
    std::optional<Reactor::Watch> watch;
  };
  using Candidates = std::list<Candidate>;

  // Registers the listener at the port of an additional rail. Only data sockets connect there.
  struct Rail final : Acceptor::Client {
    Rail(Listener& of, std::shared_ptr<Acceptor> at) : listener(of), acceptor(std::move(at)) {}

    void onHandshake(std::unique_ptr<Socket> socket, ConstBytes) override {
      Acceptor::refuse(*socket, Verdict::kUnknownListener);
    }
    void onJoin(std::unique_ptr<Socket> socket, unsigned number, Bytes join) override {
      listener.onJoin(std::move(socket), number, join);
    }
    void onTick(Milliseconds) override {}
    void onFailure(const Error& error) override { listener.onFailure(error); }

    Listener& listener;
    std::shared_ptr<Acceptor> acceptor;
  };

  bool timedOut(Candidate& candidate, Milliseconds elapsed);
  void makeRoom();
  std::unique_ptr<FabricSocket> takeFabricSocket(unsigned rail);
  Routes prepareRoutes(Candidate& candidate);
  void readRoutes(Candidates::iterator candidate);
  void awaitTrial(Candidate& candidate);

  void onHandshake(std::unique_ptr<Socket> socket, ConstBytes message) override;
  void onJoin(std::unique_ptr<Socket> socket, unsigned number, Bytes join) override;
  void onTick(Milliseconds elapsed) override;
  void onFailure(const Error& error) override;
  void conclude();

  Endpoint endpoint_;
  std::shared_ptr<Acceptor> acceptor_;
  Binding binding_;
  Handle handle_;

  // Under the reactor's lock.
  std::list<Rail> rails_;
  std::multimap<unsigned, std::unique_ptr<FabricSocket>> opened_;  // by rail
  Candidates candidates_;
  std::optional<Error> handshakeError_, failure_;
  std::optional<std::string> otherJob_;
  std::optional<Session> session_;
  Milliseconds sinceHandshakeError_{}, awaitedFor_{};
  std::atomic<bool> waitsForEver_ = false, awaited_ = false, concluded_ = false;
};

}  // namespace hushring
