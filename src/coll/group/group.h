// The ranks of a member table, and the pipes between this one and the others.
#pragma once

#include "coll/group/gpu_memory.h"
#include "coll/group/local_member.h"
#include "coll/group/reducer.h"
#include "coll/group/sealed_pipe.h"
#include "coll/schedule/schedule.h"

namespace hushring {

// A lane is an independent order of messages. The C API's lanes are numbered first.
inline constexpr uint16_t kUserLanes = 64;
inline constexpr uint16_t kFirstCollectiveLane = kUserLanes, kCollectiveLanes = 4;
// Each collective lane has a second one, on which HEAR's exponents and tags travel beside its codewords.
inline constexpr uint16_t kFirstSideLane = kFirstCollectiveLane + kCollectiveLanes;
// These two are always sealed connections, even within a node.
inline constexpr uint16_t kTreeLane = kFirstSideLane + kCollectiveLanes, kMonitorLane = kTreeLane + 1;

// For one thread at a time. No call blocks.
class Group {
 public:
  using Clock = std::chrono::steady_clock;

  // Throws if the rows disagree. No lane but the tree's may be used until every rank has confirmed the table.
  Group(Identity identity, LocalMember local, const MemberTable& table, Workspace& workspace, GpuMemory* gpu);

  uint32_t rank() const { return identity_.rank; }
  uint32_t ranks() const { return identity_.ranks; }
  const Layout& layout() const { return layout_; }
  Algorithm algorithm() const { return local_.row.algorithm; }
  const HearSettings& hearSettings() const { return local_.row.hear; }
  const JobKey& key() const { return identity_.key; }
  Network& network() const { return local_.network; }
  size_t interface() const { return local_.interface; }
  Workspace& workspace() const { return context_.workspace; }
  GpuMemory* gpu() const { return gpu_; }
  bool underNccl() const { return context_.endpoint.underNccl; }
  // The cores that this node's ranks may run on, all together. Nothing if some are in another container.
  std::optional<uint32_t> nodeCores() const;

  // Made at first use, and kept.
  Pipe& to(Route route);
  Pipe& from(Route route);
  // From now on, to() and from() on this lane lead to the reducer for the peer ranks() + index.
  void attach(uint32_t index, uint16_t lane, const std::shared_ptr<Reducer>& reducer);

  // Throws if a peer has failed or died, or has left while a pipe waits for it. To be called now and then. With
  // `allNeeded`, as in a collective, the neighbours in the tree count as waited for.
  void checkPeers(bool allNeeded = false);
  // Whether a peer's death is in its grace period. checkPeers will throw when that ends, and should be called eight
  // times during it. Safe from any thread.
  bool failing() const { return failing_; }
  // Stops every pipe and tells the peers why. Returns the first cause, which may be another rank's.
  Error fail(const Error& error);
  // Closes every pipe cleanly. Except under NCCL, whose abort looks the same, it blocks until the peers' machines have
  // all that was sent, or have failed.
  void close();

 private:
  using Pipes = std::map<Route, std::unique_ptr<Pipe>>;

  // A connection that carries nothing, to a peer whose exit would otherwise not be noticed.
  struct PeerMonitor {
    std::unique_ptr<SealedPipe> pipe;
    std::optional<AwakeTimer> gone;  // the grace period, begun when the peer left or proved unreachable
    bool wanted = false;             // a pipe waited for the peer at the latest check
  };

  Binding binding(uint32_t from, uint32_t to, uint16_t lane) const;
  bool sharesMemory(uint32_t peer) const;
  std::unique_ptr<Pipe> sharedPipe(bool sending, Route route);
  std::unique_ptr<SealedPipe> dial(Route route);
  void inspect(uint32_t peer, Control* control);
  void checkPeerMonitor(uint32_t peer, PeerMonitor& monitor);
  void monitorPeer(uint32_t peer, Pipe& pipe);
  AwakeTimer beginGrace() const { return AwakeTimer(graceFor(network().settings().timeout)); }

  const Identity identity_;
  LocalMember local_;
  const std::vector<Member> members_;
  const Digest tableHash_;
  const Layout layout_;
  const PipeContext context_;
  GpuMemory* const gpu_;
  std::map<uint32_t, SharedSegment> segments_;  // of the other ranks on this node
  std::optional<ListenerFamily> listeners_;
  Pipes outgoing_, incoming_;
  std::map<uint32_t, PeerMonitor> peerMonitors_;
  std::optional<std::pair<uint32_t, AwakeTimer>> death_;  // the first dead peer, and its grace period
  std::atomic<bool> failing_ = false;
};

}  // namespace hushring
