// `hushring aggregate`: the keyless reducer. The server admits clients and gathers them into teams.
#pragma once

#include "coll/aggregator/team.h"
#include "net/connection/acceptor.h"

namespace hushring::aggregator {

// Serves on its own threads from construction to destruction.
class Server final : private Acceptor::Client {
 public:
  struct Limits {
    uint64_t memoryBytes;  // for frames, of all teams together
    size_t connections;
    size_t candidates;  // sockets between their handshake and their Join
  };

  Server(const Address& address, const JobKey& key, const Settings& settings, const Limits& limits);
  ~Server();

  const Address& address() const { return acceptor_.address(); }

 private:
  // A handshake that we have answered. It may be a replay, until the first frame has come.
  struct Candidate {
    std::unique_ptr<FrameSocket> socket;
    JoinRequest::Encoded request{};
    Milliseconds age{};
    std::optional<Reactor::Watch> watch;
  };
  using Candidates = std::list<Candidate>;
  // A team that still lacks members.
  struct PendingTeam {
    uint32_t members = 0;
    std::map<uint32_t, std::unique_ptr<FrameSocket>> present;
    Milliseconds shortestTimeout = Milliseconds::max(), age{};
  };
  using PendingTeams = std::map<JoinRequest::TeamId, PendingTeam>;

  void onHandshake(std::unique_ptr<Socket> socket, ConstBytes message) override;
  void onJoin(std::unique_ptr<Socket>, unsigned, Bytes) override {}
  void onTick(Milliseconds elapsed) override;
  void onFailure(const Error& error) override;

  void readJoin(Candidates::iterator candidate);
  void admit(const JoinRequest& request, std::unique_ptr<FrameSocket>& socket);
  void form(PendingTeams::iterator pending);
  PendingTeams::iterator reject(PendingTeams::iterator pending, const std::string& reason);

  const JobKey key_;
  const Milliseconds timeout_;
  const Limits limits_;
  const Descriptor stop_;
  Reactor reactor_;
  // Held until the constructor ends: the port opens before our handler is registered, and a client that connects in
  // between must not be refused.
  std::unique_lock<std::recursive_mutex> starting_ = reactor_.lock();
  Acceptor acceptor_;

  // Under the reactor's lock.
  Candidates candidates_;  // oldest first
  PendingTeams pendingTeams_;
  std::list<Team> teams_;
};

}  // namespace hushring::aggregator
