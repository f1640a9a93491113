#include "net/transport/ucx/ucx_socket.h"

#include <algorithm>

#include "base/awake_timer.h"
#include "base/error.h"
#include "base/pages.h"

namespace hushring::ucx {
namespace {

using namespace std::chrono_literals;

// Heads are sent eagerly, so a sender may be only this many ahead. A body waits at its sender until it is asked for.
constexpr uint32_t kWindow = 8;
// How long a closing socket waits for a live peer to finish the transfers in flight.
constexpr auto kCloseTimeout = 250ms;

enum Kind : uint8_t { kHeadMessage = FabricSocket::kHead, kBodyMessage = FabricSocket::kBody, kCredit };

// All that UCX may use after the fabric socket has ended. Under the worker's lock.
struct State final : Mailbox {
  struct Operation {
    void* request = nullptr;
    size_t bytes = 0;
    std::array<uint8_t, 13> header{};
  };
  struct Slot {
    std::optional<size_t> size;
    std::array<uint8_t, FabricSocket::kMaxHeadBytes> bytes;
  };
  struct Region {
    Bytes memory;
    ucp_mem_h registration = nullptr;
    Pages owned;
  };

  State(Worker& on, bool sending) : worker(on), slots(sending ? 0 : kWindow) {}
  ~State() override {
    for (const Region& region : regions) {
      if (region.owned) worker.unmap(region.registration);
    }
  }

  // Nothing here is authenticated, so it is only kept within bounds: the records inside show any change.
  // NOLINTNEXTLINE(bugprone-exception-escape): the header's size is checked before it is read
  ucs_status_t deliver(ConstBytes header, void* data, size_t bytes, bool rendezvous) noexcept override {
    if (header.size() != 1 + sizeof(uint32_t)) return refuse();
    const uint8_t kind = header[0];
    const auto number = Reader(header.subspan(1)).number<uint32_t>();
    if (slots.empty() != (kind == kCredit) || rendezvous != (kind == kBodyMessage)) return refuse();
    if (kind == kCredit) {
      if (number - credited <= heads - credited) credited = number;  // else an older one has been overtaken
    } else if (kind == kBodyMessage && !offer) {
      offer = data;
      offerBytes = bytes;
      return UCS_INPROGRESS;
    } else if (Slot& slot = slots[number % kWindow];
               kind == kHeadMessage && number - heads < kWindow && !slot.size && bytes <= slot.bytes.size()) {
      std::copy_n(static_cast<const uint8_t*>(data), bytes, slot.bytes.begin());
      slot.size = bytes;
    } else {
      return refuse();
    }
    return UCS_OK;
  }

  ucs_status_t refuse() noexcept {
    garbled = true;
    return UCS_OK;
  }

  ucs_status_t check(Operation& operation) const noexcept {
    if (!operation.request) return UCS_OK;
    const ucs_status_t status = worker.ucx.ucp_request_check_status(operation.request);
    if (status != UCS_INPROGRESS) worker.ucx.ucp_request_free(std::exchange(operation.request, nullptr));
    return status;
  }

  bool settle() noexcept override {
    if (offer) worker.ucx.ucp_am_data_release(worker.get(), std::exchange(offer, nullptr));
    return std::ranges::all_of(operations, [&](Operation& each) { return check(each) != UCS_INPROGRESS; });
  }

  Worker& worker;
  std::vector<Region> regions;
  std::array<Operation, 3> operations;  // by kind
  std::vector<Slot> slots;
  uint32_t heads = 0, credited = 0;  // how many have been sent or taken, and how many of them the sender knows taken
  void* offer = nullptr;             // of the next body
  size_t offerBytes = 0;
  bool garbled = false;
};

class UcxSocket final : public FabricSocket {
 public:
  UcxSocket(Worker& worker, bool sending)
      : worker_(worker), ucx_(worker.ucx), sending_(sending), state_(std::make_unique<State>(worker, sending)) {
    const auto lock = worker_.lock();
    id_ = worker_.add(*state_);
  }

  ~UcxSocket() override {
    auto lock = worker_.lockUnlessRetired();
    if (lock && used_ && peer_->status == UCS_OK) {
      const ucp_request_param_t parameters{};
      State::Operation flush{ucx_.ucp_ep_flush_nbx(peer_->endpoint, &parameters)};
      if (UCS_PTR_IS_PTR(flush.request) && !await(flush, lock) && lock) ucx_.ucp_request_free(flush.request);
    }
    if (!lock) {
      std::ignore = state_.release();
      return;
    }
    worker_.bury(id_, std::move(state_));
  }

  std::vector<uint8_t> address() const override {
    std::vector<uint8_t> bytes(sizeof id_ + worker_.address().size());
    Writer(bytes).number(id_).bytes(worker_.address());
    return bytes;
  }

  void meet(ConstBytes address) override {
    if (address.size() <= sizeof id_) throw Error(Error::kRemote, "the peer sent no UCX address");
    Reader reader(address);
    peerId_ = reader.number<uint64_t>();
    const auto lock = worker_.lock();
    peer_ = worker_.peerAt(reader.rest());
  }

  void admit(Bytes memory) override {
    const auto lock = worker_.lock();
    state_->regions.push_back({memory, worker_.share(memory)});
  }

  Bytes allocate(size_t bytes) override {
    Pages owned = mapPages(bytes, "buffer for UCX");
    const Bytes memory = bytesOf(owned);
    const auto lock = worker_.lock();
    state_->regions.push_back({memory, worker_.map(memory), std::move(owned)});
    return memory.first(bytes);
  }

  bool start(Part part, Bytes buffer) override {
    if (!sending_ && part == kHead) {
      headBuffer_ = buffer;
      return true;
    }
    const auto lock = worker_.lock();
    State& state = *state_;
    const auto ready = [&] {
      return sending_ ? part == kBody || state.heads - state.credited < kWindow : !!state.offer;
    };
    if (!ready()) worker_.progress();
    requireIntact();
    if (!ready()) return false;
    used_ = true;
    if (sending_) {
      send(static_cast<Kind>(part), part == kHead ? state.heads++ : 0, buffer);
      return true;
    }
    if (state.offerBytes > buffer.size()) throw changed();
    const ucp_request_param_t parameters = describe(buffer, 0);
    begin(kBodyMessage, state.offerBytes,
          ucx_.ucp_am_recv_data_nbx(worker_.get(), std::exchange(state.offer, nullptr), buffer.data(), state.offerBytes,
                                    &parameters));
    return true;
  }

  std::optional<size_t> finish(Part part) override {
    const auto lock = worker_.lock();
    const auto look = [&] { return !sending_ && part == kHead ? takeHead() : outcome(state_->operations[part]); };
    std::optional<size_t> size = look();
    if (!size) {
      worker_.progress();
      size = look();
    }
    if (!size) requireIntact();  // what arrived before a failure is still delivered
    if (!sending_) grantCredit();
    return size;
  }

  // A send only reads staging, which holds nothing but ciphertext, so it may go on.
  bool stop() noexcept override {
    auto lock = worker_.lockUnlessRetired();
    return sending_ || !lock || await(state_->operations[kBody], lock);
  }

 private:
  static Error changed() {
    return {Error::kAuthentication, "a UCX message failed authentication: its framing was changed"};
  }
  Error broken(ucs_status_t status) const { return {Error::kRemote, "UCX reports: ", ucx_.ucs_status_string(status)}; }

  void requireIntact() const {
    if (state_->garbled) throw changed();
    if (peer_->status != UCS_OK) throw broken(peer_->status);
  }

  ucp_request_param_t describe(Bytes buffer, uint32_t flags) const {
    ucp_request_param_t parameters{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                   .flags = flags,
                                   .memory_type = UCS_MEMORY_TYPE_HOST};
    for (const State::Region& region : state_->regions) {
      if (!liesIn(buffer, region.memory)) continue;
      parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
      parameters.memh = region.registration;
    }
    return parameters;
  }

  void send(Kind kind, uint32_t number, Bytes buffer) {
    auto& header = state_->operations[kind].header;
    Writer(header).number(peerId_).number<uint8_t>(kind).number(number);
    const ucp_request_param_t parameters =
        describe(buffer, kind == kBodyMessage ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER);
    begin(kind, buffer.size(),
          ucx_.ucp_am_send_nbx(peer_->endpoint, Worker::kMessageId, header.data(), header.size(), buffer.data(),
                               buffer.size(), &parameters));
  }

  void begin(Kind kind, size_t bytes, void* request) {
    if (UCS_PTR_IS_ERR(request)) {
      if (kind != kCredit) throw broken(UCS_PTR_STATUS(request));
      request = nullptr;  // a sender that has gone needs no credit
    }
    state_->operations[kind].request = request;
    state_->operations[kind].bytes = bytes;
  }

  std::optional<size_t> outcome(State::Operation& operation) const {
    const ucs_status_t status = state_->check(operation);
    if (status == UCS_INPROGRESS) return std::nullopt;
    if (status != UCS_OK) throw broken(status);
    peer_->unresponsive &= &operation != &state_->operations[kBody];  // a body takes both ends
    return operation.bytes;
  }

  std::optional<size_t> takeHead() {
    State::Slot& slot = state_->slots[state_->heads % kWindow];
    if (!slot.size) return std::nullopt;
    std::copy_n(slot.bytes.begin(), std::min(*slot.size, headBuffer_.size()), headBuffer_.begin());
    ++state_->heads;
    return std::exchange(slot.size, std::nullopt);
  }

  void grantCredit() {
    State& state = *state_;
    if (state.heads - state.credited < kWindow / 2 || peer_->status != UCS_OK) return;
    if (state.check(state.operations[kCredit]) != UCS_INPROGRESS) send(kCredit, state.credited = state.heads, {});
  }

  // UCX can take back a transfer only by closing the endpoint, which other fabric sockets share.
  bool await(State::Operation& operation, std::unique_lock<std::mutex>& lock) noexcept {
    AwakeTimer timer(kCloseTimeout);
    while (state_->check(operation) == UCS_INPROGRESS) {
      peer_->unresponsive |= timer.expired();
      if (peer_->unresponsive) return false;
      worker_.progress();
      lock.unlock();
      std::this_thread::yield();
      lock = worker_.lockUnlessRetired();
      if (!lock) return false;
    }
    return true;
  }

  Worker& worker_;
  const Library& ucx_;
  const bool sending_;
  std::unique_ptr<State> state_;
  uint64_t id_ = 0, peerId_ = 0;
  std::shared_ptr<Peer> peer_;
  Bytes headBuffer_;
  bool used_ = false;
};

}  // namespace

std::unique_ptr<FabricSocket> openFabricSocket(Worker& worker, bool sending) {
  return std::make_unique<UcxSocket>(worker, sending);
}

}  // namespace hushring::ucx
