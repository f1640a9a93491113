#include "coll/group/group.h"

#include <algorithm>

#include "base/machine.h"
#include "coll/group/shared_pipe.h"

namespace hushring {
namespace {

std::vector<Member> decodeTable(const MemberTable& table, const Identity& identity, const Member& own) {
  if (table.size() != identity.ranks || table[identity.rank] != own.encode()) {
    throw Error(Error::kAuthentication, "the member table does not hold this rank's own row: two processes claim rank ",
                identity.rank, ", or the rendezvous is stale or was changed");
  }
  std::vector<Member> members;
  for (const Member::Encoded& row : table) {
    members.push_back(Member::decode(row));
    requireAgreement(members[0], 0, members.back(), members.size() - 1);
  }
  return members;
}

Layout layoutOf(const std::vector<Member>& members, bool parties) {
  std::map<decltype(Member::host), uint32_t> firstRankOn;
  std::vector<uint32_t> labels(members.size());
  for (uint32_t rank = 0; rank < members.size(); ++rank) {
    // Whatever a party's row claims, it is another node.
    labels[rank] = parties ? rank : firstRankOn.try_emplace(members[rank].host, rank).first->second;
  }
  return Layout(labels);
}

const SharedSegment& openSegment(std::map<uint32_t, SharedSegment>& opened, uint32_t rank, const Member& member) {
  try {
    return opened.try_emplace(rank, member.segment).first->second;
  } catch (const Error& error) {
    throw Error(error.kind(), "rank ", rank, ": ", error.what());
  }
}

SealedPipe::Traffic trafficOf(Route route) {
  return route.lane < kTreeLane ? SealedPipe::Traffic::kPayload : SealedPipe::Traffic::kInternal;
}

// Appends the rank that found the failure, unless the text has it. A peer's report may lack it, since a connection that
// fails by itself tells its peer before the group can add the rank.
std::string withFinder(std::string cause, uint32_t rank) {
  constexpr std::string_view kFinder = " (found by rank ";
  if (cause.find(kFinder) == std::string::npos) cause += concat(kFinder, rank, ')');
  return cause;
}

}  // namespace

Group::Group(Identity identity, LocalMember local, const MemberTable& table, Workspace& workspace, GpuMemory* gpu)
    : identity_(std::move(identity)),
      local_(std::move(local)),
      members_(decodeTable(table, identity_, local_.row)),
      tableHash_(sha256({{table[0].data(), table.size() * sizeof(Member::Encoded)}})),
      layout_(layoutOf(members_, !identity_.parties.empty())),
      context_{{network().settings(), identity_.key, network().reactor(), true, &network().rails(local_.interface),
                identity_.purpose == Binding::Purpose::kCollNet, this},
               network(),
               local_.interface,
               workspace},
      gpu_(gpu) {
  // Open the neighbours' segments now, since a neighbour may exit as soon as the table is confirmed.
  const std::vector<uint32_t>& neighbours = layout_.members(layout_.nodeOf(rank()));
  local_.segment.resize(neighbours.size() * kTreeLane * SharedPipe::kRingBytes);
  for (const uint32_t peer : neighbours) {
    try {
      if (peer != rank() && sharesMemory(peer)) openSegment(segments_, peer, members_[peer]);
    } catch (const Error& error) {
      // Ignore a remote error, which could not be reported to any rank yet. A dead neighbour will fail the
      // confirmation, and any other cause will fail the first pipe to that neighbour.
      if (error.kind() != Error::kRemote) throw;
    }
  }
  listeners_.emplace(context_.endpoint, local_.acceptor, local_.row.listeners, [this](Route route) {
    const bool exists = route.peer < ranks() && route.peer != rank() && route.lane <= kMonitorLane;
    return exists ? std::optional(binding(route.peer, rank(), route.lane)) : std::nullopt;
  });
}

Binding Group::binding(uint32_t from, uint32_t to, uint16_t lane) const {
  Binding bound = identity_.binding(identity_.purpose, tableHash_, from, to, lane);
  bound.light = lane >= kTreeLane || local_.hasGivenAddress(from) || local_.hasGivenAddress(to);
  return bound;
}

// Containers on one host may be unable to share memory, and then use sealed connections.
bool Group::sharesMemory(uint32_t peer) const {
  return layout_.nodeOf(peer) == layout_.nodeOf(rank()) && members_[peer].segment.domain == local_.row.segment.domain;
}

std::optional<uint32_t> Group::nodeCores() const {
  std::vector<pid_t> processes;
  for (const uint32_t peer : layout_.members(layout_.nodeOf(rank()))) {
    if (!sharesMemory(peer)) return std::nullopt;
    processes.push_back(static_cast<pid_t>(members_[peer].segment.process));
  }
  return coresOf(processes);
}

std::unique_ptr<Pipe> Group::sharedPipe(bool sending, Route route) {
  const std::vector<uint32_t>& neighbours = layout_.members(layout_.nodeOf(rank()));
  const size_t sender = std::ranges::lower_bound(neighbours, sending ? rank() : route.peer) - neighbours.begin();
  const SharedSegment& segment =
      sending && route.peer != rank() ? openSegment(segments_, route.peer, members_[route.peer]) : local_.segment;
  return std::make_unique<SharedPipe>(
      sending, route.peer,
      segment.map((sender * kTreeLane + route.lane) * SharedPipe::kRingBytes, SharedPipe::kRingBytes), workspace(),
      gpu_, route.lane < kUserLanes ? SharedPipe::kMessageCapacity : SharedPipe::kCollectiveCapacity);
}

std::unique_ptr<SealedPipe> Group::dial(Route route) {
  const Member& peer = members_[route.peer];
  auto pipe = std::make_unique<SealedPipe>(
      context_, route.peer, trafficOf(route), local_.addressOf(route.peer, peer),
      listenerId(peer.listeners, {rank(), route.lane}), binding(rank(), route.peer, route.lane),
      route.lane == kTreeLane ? Connector::Listening::kLate : Connector::Listening::kAlready);
  if (route.lane == kTreeLane) pipe->standBy();
  return pipe;
}

Pipe& Group::to(Route route) {
  if (const auto known = outgoing_.find(route); known != outgoing_.end()) return *known->second;
  const bool shared = route.lane < kTreeLane && sharesMemory(route.peer);
  return *outgoing_.emplace(route, shared ? sharedPipe(true, route) : dial(route)).first->second;
}

Pipe& Group::from(Route route) {
  if (const auto known = incoming_.find(route); known != incoming_.end()) return *known->second;
  if (!listeners_) throw Error(Error::kInternal, "the group has failed");
  if (route.lane < kTreeLane && sharesMemory(route.peer)) {
    return *incoming_.emplace(route, sharedPipe(false, route)).first->second;
  }
  auto pipe = std::make_unique<SealedPipe>(context_, route.peer, trafficOf(route), listeners_->listener(route));
  if (route.lane == kTreeLane) pipe->standBy();  // it always has a receive posted
  return *incoming_.emplace(route, std::move(pipe)).first->second;
}

void Group::attach(uint32_t index, uint16_t lane, const std::shared_ptr<Reducer>& reducer) {
  outgoing_[{ranks() + index, lane}] = std::make_unique<ReducerPipe>(reducer, Reducer::kContribution);
  incoming_[{ranks() + index, lane}] = std::make_unique<ReducerPipe>(reducer, Reducer::kTotal);
}

void Group::checkPeers(bool allNeeded) {
  for (auto& [peer, monitor] : peerMonitors_) checkPeerMonitor(peer, monitor);
  for (const Pipes* pipes : {&outgoing_, &incoming_}) {
    for (const auto& [route, pipe] : *pipes) {
      Control* const control = pipe->control();
      inspect(route.peer, control);
      if (control && allNeeded && route.lane == kTreeLane) {
        control->waitForFrozenPeer(underNccl());
        control->await();
      }
      if (route.peer != rank() && pipe->awaited && pipe->needsPeerMonitor()) monitorPeer(route.peer, *pipe);
    }
  }
  // A peer that could not be reached while nothing waited for it may be back when something does.
  std::erase_if(peerMonitors_, [](const auto& entry) {
    const PeerMonitor& monitor = entry.second;
    return monitor.gone && !monitor.wanted && !monitor.pipe->control();
  });
  // A peer's death is reported only after a grace period, so that a rank that exits abruptly after its last call does
  // not fail that call on the others.
  if (death_ && death_->second.expired()) {
    throw Error(Error::kRemote, "rank ", death_->first, ": the connection ", kEndedUncleanly);
  }
}

void Group::monitorPeer(uint32_t peer, Pipe& pipe) {
  PeerMonitor& monitor = peerMonitors_[peer];
  monitor.wanted = true;
  if (!monitor.pipe) monitor.pipe = dial({peer, kMonitorLane});
  if (Control* const control = monitor.pipe->control()) control->await();
  if (monitor.gone && monitor.gone->expired() && !pipe.arriving()) {
    throw Error(Error::kRemote, "rank ", peer,
                " has left, is frozen or cannot be reached, and a transfer waits for it");
  }
}

void Group::inspect(uint32_t peer, Control* control) {
  if (!control) return;
  if (control->peerLeft()) {
    if (death_ || !control->peerDied()) return;
    death_.emplace(peer, beginGrace());
    failing_ = true;
  } else if (control->failed()) {
    const Error failure = control->failure();
    throw Error(failure.kind(), "rank ", peer, ": ", failure.what());
  }
}

void Group::checkPeerMonitor(uint32_t peer, PeerMonitor& monitor) {
  monitor.wanted = false;
  if (monitor.gone || !monitor.pipe) return;
  try {
    if (!monitor.pipe->connect()) return;
  } catch (const Error& error) {
    if (error.kind() != Error::kRemote) throw;
    monitor.gone = beginGrace();
    return;
  }
  // A peer that closes in the middle of this handshake would look as if it had died, so a monitor records only that the
  // peer is gone.
  Control* const control = monitor.pipe->control();
  if (control->peerLeft()) {
    monitor.gone = beginGrace();
  } else {
    inspect(peer, control);
  }
}

Error Group::fail(const Error& error) {
  std::vector<std::pair<uint32_t, Pipe*>> pipes;
  for (const Pipes* each : {&outgoing_, &incoming_}) {
    for (const auto& [route, pipe] : *each) pipes.emplace_back(route.peer, pipe.get());
  }
  for (const auto& [peer, monitor] : peerMonitors_) {
    if (monitor.pipe) pipes.emplace_back(peer, monitor.pipe.get());
  }
  // Another rank's report is passed on, so that every rank names the same cause.
  const auto findReport = [&]() -> std::optional<std::pair<uint32_t, std::string>> {
    for (const auto& [peer, pipe] : pipes) {
      if (const auto words = pipe->control() ? pipe->control()->peerReport() : std::nullopt) return {{peer, *words}};
    }
    return listeners_ ? listeners_->peerReport() : std::nullopt;
  };
  const auto report = error.kind() == Error::kRemote ? findReport() : std::nullopt;
  const auto [finder, cause] = report.value_or(std::pair(rank(), error.what()));
  const Error notice(Error::kRemote, withFinder(cause, finder));
  for (const auto& [peer, pipe] : pipes) pipe->abort(notice);
  if (listeners_) listeners_->abort(notice);
  listeners_.reset();
  return report ? notice : error;
}

void Group::close() {
  peerMonitors_.clear();
  outgoing_.clear();
  incoming_.clear();
  listeners_.reset();
  if (!underNccl()) network().reactor().lingering().await(this);
}

}  // namespace hushring
