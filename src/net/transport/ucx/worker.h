// UCX on one NIC: its context and worker, the endpoints to other workers, and the registered memory.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/file.h"
#include "net/transport/tcp/interfaces.h"
#include "net/transport/ucx/library.h"

namespace hushring::ucx {

// All fabric sockets between two workers share one endpoint, which lasts until it fails. UCX pairs two workers'
// endpoints in the order of their making, so closing one of our own could break a connection that the peer has made
// since.
struct Peer {
  ucp_ep_h endpoint = nullptr;
  ucs_status_t status = UCS_OK;
  bool unresponsive = false;  // a wait for it has timed out, so later ones are skipped
};

// Where active messages arrive. Their header begins with a mailbox's id.
class Mailbox {
 public:
  virtual ~Mailbox() = default;

  // As for UCX's callback, with the rest of the header.
  virtual ucs_status_t deliver(ConstBytes header, void* data, size_t bytes, bool rendezvous) noexcept = 0;
  // Whether UCX has let go of all of its memory.
  virtual bool settle() noexcept = 0;
};

class Context {
 public:
  Context(const Library& library, const Interface& nic, const std::string& transports);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() { ucx_.ucp_cleanup(handle_); }

  ucp_context_h get() const { return handle_; }

 private:
  const Library& ucx_;
  ucp_context_h handle_ = nullptr;
};

// Every method but lock() needs the lock.
class Worker {
 public:
  static constexpr unsigned kMessageId = 0;

  Worker(const Library& library, const Interface& nic, const std::string& transports);
  ~Worker();

  // Throws once the process has begun to exit, when UCX's own destructors run.
  [[nodiscard]] std::unique_lock<std::mutex> lock();
  // For clean-up. It does not own the lock once the process has begun to exit.
  [[nodiscard]] std::unique_lock<std::mutex> lockUnlessRetired() noexcept;
  // Ends all use of UCX. Needs no lock.
  void retire() noexcept;

  ucp_worker_h get() const { return handle_.get(); }
  const std::vector<uint8_t>& address() const { return address_; }
  std::shared_ptr<Peer> peerAt(ConstBytes address);

  ucp_mem_h map(Bytes memory);
  void unmap(ucp_mem_h registration) noexcept { ucx.ucp_mem_unmap(context_.get(), registration); }
  // Registers it at the first call, for the life of the worker.
  ucp_mem_h share(Bytes memory);

  uint64_t add(Mailbox& mailbox);
  // Keeps the mailbox until it has settled. Nothing more is delivered to it.
  void bury(uint64_t id, std::unique_ptr<Mailbox> mailbox) noexcept;

  void progress() noexcept;

  const Library& ucx;

 private:
  static ucs_status_t onMessage(void* self, const void* header, size_t headerBytes, void* data, size_t bytes,
                                const ucp_am_recv_param_t* details);
  bool turn() noexcept;
  void close(Peer& peer) noexcept;
  void keep(int events) noexcept;

  const std::string nic_;
  const Context context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> handle_;
  std::vector<uint8_t> address_;

  std::mutex mutex_;
  std::map<std::vector<uint8_t>, std::shared_ptr<Peer>> peers_;
  std::map<const uint8_t*, ucp_mem_h> shared_;
  std::map<uint64_t, Mailbox*> mailboxes_;
  std::list<std::unique_ptr<Mailbox>> buried_;
  bool anyPeerFailed_ = false;

  std::atomic<bool> polled_ = false, retired_ = false;
  Descriptor wakeup_;
  std::thread keeper_;
};

}  // namespace hushring::ucx
