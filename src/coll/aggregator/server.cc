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
  // At every knock, since a failure takes us off the acceptor's list.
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
  Application::Encoded application;
  std::array<uint8_t, 1 + kNoiseOverhead> reply{static_cast<uint8_t>(Verdict::kContinue)};
  try {
    noise.read(message, application);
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

  if (candidates_.size() == limits_.candidates) candidates_.pop_front();  // a real client applies again
  const auto candidate = candidates_.emplace(candidates_.end());
  candidate->socket = std::make_unique<FrameSocket>(std::move(socket), noise.split(), Role::kResponder);
  candidate->application = application;
  candidate->watch.emplace(reactor_, candidate->socket->descriptor(),
                           Reactor::Handlers{[this, candidate] { listenTo(candidate); }});
}

void Server::listenTo(Candidates::iterator candidate) {
  try {
    const Header* const header = candidate->socket->arriving();
    if (!header) return;
    if (header->kind != RecordKind::kJoin) throw Error(Error::kRemote, "the first frame must be a Join");
    candidate->socket->receive(nullptr);
    candidate->watch.reset();
    admit(Application::decode(candidate->application), candidate->socket);
  } catch (const std::exception& error) {
    if (candidate->socket) candidate->socket->sendLastWords(error.what());
  }
  candidates_.erase(candidate);
}

// Takes the socket, unless it throws.
void Server::admit(const Application& application, std::unique_ptr<FrameSocket>& socket) {
  teams_.remove_if([](const Team& team) { return team.ended(); });
  size_t connections = 0;
  for (const Team& team : teams_) connections += team.size();
  for (const auto& [id, gathering] : gatherings_) connections += gathering.present.size();
  if (connections >= limits_.connections) {
    throw Error(Error::kSystem, "it is full, with ", connections, " connections; raise its `ulimit -n`");
  }

  const auto entry = gatherings_.try_emplace(application.team, Gathering{application.members}).first;
  Gathering& gathering = entry->second;
  if (gathering.members != application.members || gathering.present.contains(application.member)) {
    throw Error(Error::kRemote, "its team has no place for member ", application.member, " of ", application.members);
  }
  gathering.present[application.member] = std::move(socket);
  gathering.shortestTimeout = std::min(gathering.shortestTimeout, application.timeout);
  count(Counter::kConnections);
  if (gathering.present.size() == gathering.members) form(entry);
}

void Server::form(Gatherings::iterator gathering) {
  uint64_t used = 0;
  for (const Team& team : teams_) used += Team::bytesFor(team.size());
  const uint64_t needed = Team::bytesFor(gathering->second.members);
  if (used + needed > limits_.memoryBytes) {
    disband(gathering, concat("it is full: the team needs ", needed, " bytes, and ", used, " of its --memory of ",
                              limits_.memoryBytes, " are in use"));
    return;
  }
  Gathering complete = std::move(gatherings_.extract(gathering).mapped());
  Team::Sockets sockets;
  for (auto& [member, socket] : complete.present) sockets.push_back(std::move(socket));
  teams_.emplace_back(std::move(sockets), complete.shortestTimeout, stop_.get());
}

Server::Gatherings::iterator Server::disband(Gatherings::iterator gathering, const std::string& reason) {
  logWarning("a team of ", gathering->second.members, " was turned away: ", reason);
  for (auto& [member, socket] : gathering->second.present) socket->sendLastWords(reason);
  return gatherings_.erase(gathering);
}

void Server::onTick(Milliseconds elapsed) {
  teams_.remove_if([](const Team& team) { return team.ended(); });
  for (Candidate& candidate : candidates_) candidate.age += elapsed;
  while (!candidates_.empty() && candidates_.front().age > outageLimit(timeout_)) candidates_.pop_front();
  for (auto entry = gatherings_.begin(); entry != gatherings_.end();) {
    Gathering& gathering = entry->second;
    entry = (gathering.age += elapsed) <= outageLimit(timeout_)
                ? std::next(entry)
                : disband(entry, concat("only ", gathering.present.size(), " of ", gathering.members,
                                        " nodes came within ", describeTimeout(timeout_)));
  }
}

// Out of memory or of descriptors. The teams go on, and those who have none yet make room.
void Server::onFailure(const Error& error) {
  acceptor_.remove(kListener);
  candidates_.clear();
  while (!gatherings_.empty()) disband(gatherings_.begin(), error.what());
}

}  // namespace hushring::aggregator
