// UCX and another NCCL plugin as queues in memory, under the library's real fabric sockets. The definitions of the two
// loaders here keep the linker from taking the real ones.
#pragma once

#include <deque>

#include "net/transport/inner/net_plugin.h"
#include "net/transport/ucx/library.h"
#include "security/fuzz/input.h"

namespace hushring::fuzz {

inline constexpr uint32_t kUcxWindow = 8;

// What is on its way to one data socket or fabric socket.
struct Wire {
  struct Message {
    Buffer bytes;
    bool body = false;
    std::optional<Buffer> header;  // for UCX, after the fabric socket's id, in place of the right one
  };

  std::deque<Message> messages;
  bool ended = false;

  Bytes posted;  // the plugin's receive
  Buffer ucxId;
  uint32_t heads = 0, credit = 0, offers = 0;
};

// Of the target's thread, so the library's own threads find nothing to deliver. A fabric socket takes the last when it
// opens, and UCX must be given its index as the peer's id.
inline thread_local std::deque<Wire> wires;

class QueuePlugin final : public inner::NetPlugin {
 public:
  std::string description() const override { return "queues"; }
  std::vector<Interface> devices(size_t) override { return {{}, {}}; }

  void* listen(int, Handle&) override { return wires.empty() ? static_cast<void*>(this) : &wires.back(); }
  void* connect(int, Handle&) override { return this; }
  void* accept(void* listener) override { return listener; }
  void* registerMemory(void*, Bytes) override { return nullptr; }
  void* send(void*, Bytes, void*) override { return nullptr; }
  void* receive(void* wire, Bytes buffer, void*) override {
    static_cast<Wire*>(wire)->posted = buffer;
    return wire;
  }
  std::optional<size_t> test(void* request) override {
    Wire& wire = *static_cast<Wire*>(request);
    if (wire.messages.empty()) return std::nullopt;
    const Buffer bytes = std::move(wire.messages.front().bytes);
    wire.messages.pop_front();
    if (bytes.size() > wire.posted.size()) throw Error(Error::kRemote, "a message is larger than its receive");
    std::ranges::copy(bytes, wire.posted.begin());
    return bytes.size();
  }

  void deregisterMemory(void*, void*) noexcept override {}
  void close(void*, bool) noexcept override {}
  void closeListener(void*) noexcept override {}
};

// A body that UCX has announced. The library must fetch or release it, or the leak is found.
struct Offer {
  Offer(Wire& on, Buffer body) : wire(on), bytes(std::move(body)) { ++wire.offers; }
  ~Offer() { --wire.offers; }

  Wire& wire;
  Buffer bytes;
};

// Keeps to the window, as a sender does, except for a message with a header of its own.
inline bool deliverOverUcx(Wire& wire, const ucp_am_handler_param_t& handler) {
  if (wire.messages.empty()) return false;
  const Wire::Message& next = wire.messages.front();
  if (!next.header && !next.body && (wire.offers > 0 || wire.heads - wire.credit >= kUcxWindow)) return false;
  Seed header;
  header.raw(wire.ucxId);
  next.header ? header.raw(*next.header) : header.bytes({next.body}).number(next.body ? 0 : wire.heads++);
  const ucp_am_recv_param_t details{.recv_attr = next.body ? uint64_t{UCP_AM_RECV_ATTR_FLAG_RNDV} : 0};
  auto* const offer = new Offer(wire, next.bytes);
  if (handler.cb(handler.arg, header.data(), header.size(), next.body ? static_cast<void*>(offer) : offer->bytes.data(),
                 offer->bytes.size(), &details) != UCS_INPROGRESS) {
    delete offer;
  }
  wire.messages.pop_front();
  return true;
}

template <class Result, class... Arguments>
void doNothing(Result (*&function)(Arguments...)) {
  function = [](Arguments...) { return Result(); };
}

}  // namespace hushring::fuzz

namespace hushring {

// NOLINTBEGIN(misc-definitions-in-headers)
std::unique_ptr<inner::NetPlugin> inner::NetPlugin::load(const std::string&) {
  return std::make_unique<fuzz::QueuePlugin>();
}

// A worker is its message handler.
ucx::Library::Library(const std::string&) {
#define DO_NOTHING(name) fuzz::doNothing(name);
  HUSHRING_UCX_CALLS(DO_NOTHING)
#undef DO_NOTHING
  using Handler = ucp_am_handler_param_t;
  ucp_worker_create = [](auto, auto, ucp_worker_h* worker) {
    *worker = reinterpret_cast<ucp_worker_h>(new Handler{});
    return UCS_OK;
  };
  ucp_worker_destroy = [](ucp_worker_h worker) { delete reinterpret_cast<Handler*>(worker); };
  ucp_worker_set_am_recv_handler = [](ucp_worker_h worker, const Handler* handler) {
    *reinterpret_cast<Handler*>(worker) = *handler;
    return UCS_OK;
  };
  ucp_worker_progress = [](ucp_worker_h worker) {
    unsigned moved = 0;
    for (fuzz::Wire& wire : fuzz::wires) moved += fuzz::deliverOverUcx(wire, *reinterpret_cast<Handler*>(worker));
    return moved;
  };
  ucp_am_data_release = [](auto, void* offer) { delete static_cast<fuzz::Offer*>(offer); };
  ucp_am_recv_data_nbx = [](auto, void* data, void* into, size_t room, auto) -> void* {
    const std::unique_ptr<fuzz::Offer> offer(static_cast<fuzz::Offer*>(data));
    fuzz::require(room >= offer->bytes.size(), "a body is fetched only if it fits");
    std::ranges::copy(offer->bytes, static_cast<uint8_t*>(into));
    return nullptr;
  };
  ucp_am_send_nbx = [](auto, auto, const void* header, size_t bytes, auto, auto, auto) -> void* {
    Reader reader({static_cast<const uint8_t*>(header), bytes});
    fuzz::Wire& wire = fuzz::wires.at(reader.number<uint64_t>());
    reader.take(1);
    wire.credit = reader.number<uint32_t>();
    return nullptr;
  };
}

void ucx::Library::check(ucs_status_t status, std::string_view) const { fuzz::require(status == UCS_OK, "UCX works"); }
// NOLINTEND(misc-definitions-in-headers)

}  // namespace hushring
