// One port of an RDMA device: its address, its registered memory, and the making of queue pairs on it.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "base/pages.h"
#include "net/transport/device_staging.h"
#include "net/transport/verbs/library.h"
#include "net/transport/verbs/options.h"

namespace hushring::verbs {

// Each of the library's objects is ended by a function of its own.
template <class T>
struct Release {
  int (*function)(T*) = nullptr;
  void operator()(T* object) const noexcept { function(object); }
};
template <class T>
using Owned = std::unique_ptr<T, Release<T>>;

// All that a queue pair needs to know of the peer's port.
struct PortAddress {
  static constexpr size_t kBytes = 20;

  bool ethernet = false;
  uint8_t mtu = 0;  // as enum ibv_mtu
  uint16_t lid = 0;
  Gid gid{};

  void write(Writer& writer) const;
  static PortAddress read(Reader& reader);
  std::string text() const;
};

// Registered memory. No key of it ever leaves the process, nor would one give the peer access.
struct Registered {
  Bytes memory;
  uint32_t key = 0;
};

// Safe from any thread.
class Port {
 public:
  // Two full packets at the largest MTU.
  static constexpr size_t kTrialBytes = 8192;

  // Throws if the port has no usable address, or too little memory may be locked.
  Port(const Library& library, std::shared_ptr<ibv_context> device, Interface nic, const Options& options);

  static ibv_port_attr query(const Library& library, ibv_context* device, int number);

  const Interface& nic() const { return nic_; }
  const PortAddress& address() const { return address_; }
  int gidIndex() const { return gidIndex_; }
  bool active() const;

  Owned<ibv_mr> registerOwn(Bytes memory) const;
  // Both register the memory at the first call, for the life of the port.
  Registered share(Bytes memory);
  std::optional<Registered> share(const DeviceStaging& staging);
  // kTrialBytes each, for all of the port's connections: zeros to send, and room for messages that nobody reads.
  Registered zeros() const { return {bytesOf(scratch_).first(kTrialBytes), scratchRegion_->lkey}; }
  Registered sink() const { return {bytesOf(scratch_).subspan(kTrialBytes, kTrialBytes), scratchRegion_->lkey}; }

  Owned<ibv_cq> makeCompletionQueue(int entries) const;
  // A reliable one that grants no remote access, and takes receives at once.
  Owned<ibv_qp> makeQueuePair(ibv_cq* completions, uint32_t sends, uint32_t receives) const;
  // `sequence` and `peerSequence` number each side's first packet.
  void connect(ibv_qp* queuePair, uint32_t sequence, const PortAddress& peer, uint32_t peerNumber,
               uint32_t peerSequence) const;

  const Library& verbs;

 private:
  int chooseGid(const ibv_port_attr& facts) const;
  Gid gidAt(int index) const;
  ibv_ah_attr pathTo(const PortAddress& peer) const;
  unsigned access() const;
  [[noreturn]] void fail(int cause, std::string_view what) const;

  const std::shared_ptr<ibv_context> device_;
  const Interface nic_;
  const Options options_;
  PortAddress address_;
  int gidIndex_ = 0;
  bool needsGlobalRoute_ = false;
  Owned<ibv_pd> domain_;
  const Pages scratch_;
  Owned<ibv_mr> scratchRegion_;

  std::mutex mutex_;
  std::map<const uint8_t*, Owned<ibv_mr>> shared_;  // null for a GPU's memory that was refused
};

}  // namespace hushring::verbs
