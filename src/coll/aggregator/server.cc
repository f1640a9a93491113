#include "coll/aggregator/server.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "base/counters.h"
#include "base/log.h"
#include "net/connection/control.h"

namespace hushring::aggregator {
namespace {

constexpr ListenerPrefix kPrefix{};

}  // namespace

Server::Server(const Address& address, const JobKey& key, const Settings& settings, const Limits& limits)
    : key_(key),
      timeout_(settings.timeout),
      limits_(limits),
      stop_(eventfd(0, EFD_CLOEXEC)),
      acceptor_(reactor_, address, settings) {
  if (!stop_) throw Error(Error::kSystem, "cannot make an event: ", describeErrno());
  // Register with the acceptor on every incoming connection, since onFailure unregisters us.
  acceptor_.addFamily(kPrefix, [this](const ListenerId&) { acceptor_.add(kListener, *this); });
  starting_.unlock();
}

Server::~Server() {
  const auto lock = reactor_.lock();
  acceptor_.removeFamily(kPrefix);
  acceptor_.remove(kListener);
  candidates_.clear();
  eventfd_write(stop_.get(), 1);
  teams_.clear();
}

void Server::onHandshake(std::unique_ptr<Socket> socket, ConstBytes message) {
  NoiseHandshake noise = handshake(Role::kResponder, key_);
  JoinRequest::Encoded request;
  std::array<uint8_t, 1 + kNoiseOverhead> reply{static_cast<uint8_t>(Verdict::kContinue)};
  try {
    noise.read(message, request);
  } catch (const Error&) {
    count(Counter::kStrangers);
    return Acceptor::refuse(*socket, Verdict::kBadHandshake);
  }
  noise.write({}, Bytes(reply).subspan(1));
  try {
    if (socket->write(ConstBytes(reply)) != reply.size()) return;  // a new socket has room, unless it is broken
  } catch (const Error&) {
    return;  // the client has given up
  }

  if (candidates_.size() == limits_.candidates) candidates_.pop_front();  // a real client retries
  const auto candidate = candidates_.emplace(candidates_.end());
  candidate->socket = std::make_unique<FrameSocket>(std::move(socket), noise.split(), Role::kResponder);
  candidate->request = request;
  candidate->watch.emplace(reactor_, candidate->socket->descriptor(),
                           Reactor::Handlers{[this, candidate] { readJoin(candidate); }});
}

void Server::readJoin(Candidates::iterator candidate) {
  try {
    const Header* const header = candidate->socket->arriving();
    if (!header) return;
    if (header->kind != RecordKind::kJoin) throw Error(Error::kRemote, "the first frame must be a Join");
    candidate->socket->receive(nullptr);
    candidate->watch.reset();
    admit(JoinRequest::decode(candidate->request), candidate->socket);
  } catch (const std::exception& error) {
    if (candidate->socket) candidate->socket->sendAbort(error.what());
  }
  candidates_.erase(candidate);
}

// Takes the socket, unless it throws.
void Server::admit(const JoinRequest& request, std::unique_ptr<FrameSocket>& socket) {
  teams_.remove_if([](const Team& team) { return team.ended(); });
  size_t connections = 0;
  for (const Team& team : teams_) connections += team.size();
  for (const auto& [id, pending] : pendingTeams_) connections += pending.present.size();
  if (connections >= limits_.connections) {
    throw Error(Error::kSystem, "it is full, with ", connections, " connections; raise its `ulimit -n`");
  }

  const auto entry = pendingTeams_.try_emplace(request.team, PendingTeam{request.members}).first;
  PendingTeam& pending = entry->second;
  if (pending.members != request.members || pending.present.contains(request.member)) {
    throw Error(Error::kRemote, "its team has no place for member ", request.member, " of ", request.members);
  }
  pending.present[request.member] = std::move(socket);
  pending.shortestTimeout = std::min(pending.shortestTimeout, request.timeout);
  count(Counter::kConnections);
  if (pending.present.size() == pending.members) form(entry);
}

void Server::form(PendingTeams::iterator pending) {
  uint64_t used = 0;
  for (const Team& team : teams_) used += Team::bytesFor(team.size());
  const uint64_t needed = Team::bytesFor(pending->second.members);
  if (used + needed > limits_.memoryBytes) {
    reject(pending, concat("it is full: the team needs ", needed, " bytes, and ", used, " of its --memory of ",
                           limits_.memoryBytes, " are in use"));
    return;
  }
  PendingTeam complete = std::move(pendingTeams_.extract(pending).mapped());
  Team::Sockets sockets;
  for (auto& [member, socket] : complete.present) sockets.push_back(std::move(socket));
  teams_.emplace_back(std::move(sockets), complete.shortestTimeout, stop_.get());
}

Server::PendingTeams::iterator Server::reject(PendingTeams::iterator pending, const std::string& reason) {
  logWarning("a team of ", pending->second.members, " was turned away: ", reason);
  for (auto& [member, socket] : pending->second.present) socket->sendAbort(reason);
  return pendingTeams_.erase(pending);
}

void Server::onTick(Milliseconds elapsed) {
  teams_.remove_if([](const Team& team) { return team.ended(); });
  for (Candidate& candidate : candidates_) candidate.age += elapsed;
  while (!candidates_.empty() && candidates_.front().age > outageLimit(timeout_)) candidates_.pop_front();
  for (auto entry = pendingTeams_.begin(); entry != pendingTeams_.end();) {
    PendingTeam& pending = entry->second;
    entry = (pending.age += elapsed) <= outageLimit(timeout_)
                ? std::next(entry)
                : reject(entry, concat("only ", pending.present.size(), " of ", pending.members, " nodes came within ",
                                       describeTimeout(timeout_)));
  }
}

// The acceptor ran out of memory or descriptors. Complete teams go on; all other clients are dropped to make room.
void Server::onFailure(const Error& error) {
  acceptor_.remove(kListener);
  candidates_.clear();
  while (!pendingTeams_.empty()) reject(pendingTeams_.begin(), error.what());
}

}  // namespace hushring::aggregator
