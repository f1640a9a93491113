#include "net/transport/ucx/worker.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "base/error.h"
#include "base/thread.h"
#include "crypto/secret.h"
#include "net/transport/nccl_configuration.h"

namespace hushring::ucx {
namespace {

constexpr int kNapMilliseconds = 1, kSleepMilliseconds = 250;
constexpr unsigned kLastMinorWithImplicitPaging = 14;

// Gives UCX the path that the site has chosen for NCCL, where UCX's own variables say nothing. Another traffic class
// need not be the lossless one.
void followNccl(const Library& ucx, ucp_config_t* config) {
  constexpr std::pair<const char*, const char*> kSettings[] = {
      {"NCCL_IB_TC", "TRAFFIC_CLASS"}, {"NCCL_IB_SL", "SL"}, {"NCCL_IB_GID_INDEX", "GID_INDEX"}};
  for (const auto& [ncclName, name] : kSettings) {
    const long long value = ncclNumber(ncclName).value_or(-1);
    if (value < 0 || std::getenv(concat("UCX_IB_", name).c_str())) continue;
    const auto set = [&, from = ncclName](const std::string& key) {
      ucx.check(ucx.ucp_config_modify(config, key.c_str(), concat(value).c_str()), concat("take ", from, '=', value));
    };
    // UCX 1.13 knows a device's settings without their prefix, and an interface's only with it. A later release gets
    // both names, and warns of the one that it does not know.
    const bool ofDevice = std::string_view(name) == "GID_INDEX";
    if (ofDevice) set(name);
    if (!ofDevice || ucx.minor > Library::kOldestMinor) set(concat("IB_", name));
  }
}

}  // namespace

Context::Context(const Library& library, const Interface& nic, const std::string& transports) : ucx_(library) {
  ucp_config_t* raw = nullptr;
  ucx_.check(ucx_.ucp_config_read(nullptr, nullptr, &raw), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(raw, ucx_.ucp_config_release);
  ucx_.check(ucx_.ucp_config_modify(raw, "NET_DEVICES", nic.name.c_str()), "take the name " + nic.name);
  ucx_.check(ucx_.ucp_config_modify(raw, "TLS", transports.c_str()), "take the transports " + transports);
  // Without their cache these releases may turn to implicit on-demand paging, which opens the whole address space to
  // one remote key. Only the InfiniBand module knows the setting, and UCX warns of one that nothing takes.
  if (ucx_.minor <= kLastMinorWithImplicitPaging && transports != "tcp") {
    ucx_.check(ucx_.ucp_config_modify(raw, "REG_METHODS", "direct"), "register memory directly");
  }
  if (transports != "tcp") followNccl(ucx_, raw);

  const ucp_params_t parameters{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucx_.check(ucx_.ucp_init_version(1, Library::kOldestMinor, &parameters, raw, &handle_),
             concat("use ", nic.name, " with the transports ", transports));
}

Worker::Worker(const Library& library, const Interface& nic, const std::string& transports)
    : ucx(library),
      nic_(nic.name),
      context_(library, nic, transports),
      handle_(nullptr, library.ucp_worker_destroy),
      wakeup_(eventfd(0, EFD_CLOEXEC)) {
  if (!wakeup_) throw Error(Error::kSystem, "cannot create an event: ", describeErrno());
  const ucp_worker_params_t parameters{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                       .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h raw = nullptr;
  ucx.check(ucx.ucp_worker_create(context_.get(), &parameters, &raw), "make a worker on " + nic_);
  handle_.reset(raw);

  const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                     UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                       .id = kMessageId,
                                       .flags = UCP_AM_FLAG_WHOLE_MSG,
                                       .cb = onMessage,
                                       .arg = this};
  ucx.check(ucx.ucp_worker_set_am_recv_handler(raw, &handler), "take active messages");

  ucp_worker_attr_t facts{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  ucx.check(ucx.ucp_worker_query(raw, &facts), "tell its address");
  const auto* bytes = reinterpret_cast<const uint8_t*>(facts.address);
  address_.assign(bytes, bytes + facts.address_length);
  ucx.ucp_worker_release_address(raw, facts.address);

  int events = -1;
  ucx.check(ucx.ucp_worker_get_efd(raw, &events), "report events");
  keeper_ = startThread("hushring-ucx", [this, events] { keep(events); });
}

Worker::~Worker() {
  retire();
  buried_.clear();
  for (const auto& [memory, registration] : shared_) unmap(registration);
}

void Worker::retire() noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (retired_.exchange(true)) return;
  }
  eventfd_write(wakeup_.get(), 1);
  keeper_.join();
  // UCX's own thread serves the worker for as long as it exists, from a table that UCX frees at exit.
  for (auto& [address, peer] : std::exchange(peers_, {})) close(*peer);
  while (turn()) continue;
  for (const auto& [id, mailbox] : mailboxes_) mailbox->settle();
  for (const auto& mailbox : buried_) mailbox->settle();
  handle_.reset();
}

std::unique_lock<std::mutex> Worker::lockUnlessRetired() noexcept {
  std::unique_lock held(mutex_);
  if (retired_) held.unlock();
  return held;
}

std::unique_lock<std::mutex> Worker::lock() {
  std::unique_lock held = lockUnlessRetired();
  if (!held) throw Error(Error::kUsage, "the process is exiting");
  return held;
}

std::shared_ptr<Peer> Worker::peerAt(ConstBytes address) {
  std::vector<uint8_t> key(address.begin(), address.end());
  if (const auto known = peers_.find(key); known != peers_.end()) return known->second;
  const auto onError = [](void* self, ucp_ep_h endpoint, ucs_status_t status) {
    auto& worker = *static_cast<Worker*>(self);
    for (auto& [itsAddress, peer] : worker.peers_) {
      if (peer->endpoint == endpoint) peer->status = status;
    }
    worker.anyPeerFailed_ = true;
  };
  const ucp_ep_params_t parameters{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                 UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                   .address = reinterpret_cast<const ucp_address_t*>(key.data()),
                                   .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                   .err_handler = {onError, this}};
  auto peer = std::make_shared<Peer>();
  if (const ucs_status_t status = ucx.ucp_ep_create(get(), &parameters, &peer->endpoint); status != UCS_OK) {
    throw Error(Error::kRemote, "UCX cannot reach the peer from ", nic_, ": ", ucx.ucs_status_string(status),
                "; check NCCL_IB_HCA, UCX_NET_DEVICES and UCX_TLS on both. If the rails are not connected, set "
                "NCCL_CROSS_NIC=0, and if they are routed, UCX_IB_ROCE_REACHABILITY_MODE=all");
  }
  return peers_[std::move(key)] = std::move(peer);
}

void Worker::close(Peer& peer) noexcept {
  const ucp_request_param_t parameters{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  void* const request = ucx.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &parameters);
  if (UCS_PTR_IS_PTR(request)) ucx.ucp_request_free(request);
}

ucp_mem_h Worker::map(Bytes memory) {
  // UCP_MEM_MAP_LOCK of 1.18, which older headers lack. Without it, first transfers on Grace would fault on each page.
  constexpr unsigned kLock = 1U << 4, kFirstMinorWithLock = 18;
  // With the type given, UCX does not ask CUDA about the address.
  const ucp_mem_map_params_t parameters{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                      UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                                                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                        .address = memory.data(),
                                        .length = memory.size(),
                                        .flags = ucx.minor >= kFirstMinorWithLock ? kLock : 0,
                                        .memory_type = UCS_MEMORY_TYPE_HOST};
  ucp_mem_h registration = nullptr;
  ucx.check(ucx.ucp_mem_map(context_.get(), &parameters, &registration),
            concat("register ", memory.size(), " bytes with ", nic_, " (see `ulimit -l` and HUSHRING_POOL_BYTES)"));
  return registration;
}

ucp_mem_h Worker::share(Bytes memory) {
  const auto known = shared_.find(memory.data());
  return known != shared_.end() ? known->second : shared_.emplace(memory.data(), map(memory)).first->second;
}

uint64_t Worker::add(Mailbox& mailbox) {
  std::array<uint8_t, sizeof(uint64_t)> random;
  fillRandom(random);
  const auto [entry, fresh] = mailboxes_.emplace(Reader(random).number<uint64_t>(), &mailbox);
  return fresh ? entry->first : add(mailbox);
}

void Worker::bury(uint64_t id, std::unique_ptr<Mailbox> mailbox) noexcept {
  mailboxes_.erase(id);
  if (mailbox->settle()) return;
  try {
    buried_.push_back(std::move(mailbox));
  } catch (const std::bad_alloc&) {
    std::ignore = mailbox.release();
  }
}

ucs_status_t Worker::onMessage(void* self, const void* header, size_t headerBytes, void* data, size_t bytes,
                               const ucp_am_recv_param_t* details) {
  if (headerBytes < sizeof(uint64_t)) return UCS_OK;
  const auto& mailboxes = static_cast<Worker*>(self)->mailboxes_;
  Reader reader({static_cast<const uint8_t*>(header), headerBytes});
  const auto entry = mailboxes.find(reader.number<uint64_t>());
  if (entry == mailboxes.end()) return UCS_OK;  // which drops it
  return entry->second->deliver(reader.rest(), data, bytes, details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
}

bool Worker::turn() noexcept {
  const bool moved = ucx.ucp_worker_progress(get()) > 0;
  if (std::exchange(anyPeerFailed_, false)) {
    std::erase_if(peers_, [&](const auto& entry) {
      if (entry.second->status != UCS_OK) close(*entry.second);
      return entry.second->status != UCS_OK;
    });
  }
  if (moved) buried_.remove_if([](const auto& mailbox) { return mailbox->settle(); });
  return moved;
}

void Worker::progress() noexcept {
  polled_.store(true, std::memory_order_relaxed);
  turn();
}

// UCX moves only inside its calls: to connect, to answer a peer, and to push out the tail of a send that it has already
// reported as done. NCCL stops calling once it has no request, so this thread steps in whenever nobody else polls.
void Worker::keep(int events) noexcept {
  std::array<pollfd, 2> watched{{{wakeup_.get(), POLLIN, 0}, {events, POLLIN, 0}}};
  while (!retired_) {
    if (polled_.exchange(false, std::memory_order_relaxed)) {
      poll(watched.data(), 1, kNapMilliseconds);
      continue;
    }
    ucs_status_t armed = UCS_ERR_BUSY;
    if (const auto held = lockUnlessRetired(); held && !turn()) armed = ucx.ucp_worker_arm(get());
    if (armed == UCS_ERR_BUSY) {
      std::this_thread::yield();
    } else {
      poll(watched.data(), watched.size(), armed == UCS_OK ? kSleepMilliseconds : kNapMilliseconds);
    }
  }
}

}  // namespace hushring::ucx
