#include "net/transport/verbs/verbs_queue_pairs.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "crypto/secret.h"
#include "net/transport/fabric.h"

namespace hushring::verbs {
namespace {

constexpr unsigned kWindow = QueuePairs::kWindow;
// A credit is under way for each body that is posted, and for every few heads that are taken.
constexpr unsigned kShortSends = 2 * kWindow;
constexpr size_t kLineBytes = 64, kLongestHead = kHeaderBytes + kTagBytes + kMaxHeadText;
// Room for every request of a first rail's three queue pairs.
constexpr int kCompletions = 2 * (kShortSends + 1) + 3 * (kWindow + 1);
constexpr uint32_t kSequenceMask = 0xFF'FFFF;

// The low byte of a request's id. The rest is the place of its body or short message in their ring.
enum Kind : uint8_t { kUnread, kShortSent, kShortArrived, kBody, kFlushed, kShortTrial, kBodyTrial };
constexpr uint64_t idOf(Kind kind, uint64_t place = 0) { return place << 8 | kind; }

ibv_sge entryFor(Bytes bytes, uint32_t key) {
  return {reinterpret_cast<uintptr_t>(bytes.data()), static_cast<uint32_t>(bytes.size()), key};
}

struct Rail {
  Port* port = nullptr;
  Owned<ibv_cq> completions;
  Owned<ibv_qp> bodies, flushes;
  uint32_t sequence = 0;
  std::optional<PortAddress> peer;  // once it is connected
  unsigned trials = 0;              // that have yet to be acknowledged
  Registered staging, device;
  uint64_t flushesSent = 0, flushesDone = 0;
  Bytes unflushed;  // the last body that has come since the last flush
};

class VerbsQueuePairs final : public QueuePairs {
 public:
  VerbsQueuePairs(const std::vector<Port*>& ports, uint8_t firstNic, bool sending)
      : firstNic_(firstNic),
        sending_(sending),
        arrivals_(sending ? kShortSends : kWindow),
        arrivalBytes_(sending ? kLineBytes : divideRoundingUp(kLongestHead, kLineBytes) * kLineBytes),
        memory_(mapPages(kShortSends * kLineBytes + arrivals_ * arrivalBytes_, "buffer for verbs")),
        region_(ports.at(0)->registerOwn(bytesOf(memory_))) {
    for (Port* const port : ports) {
      Rail& rail = rails_.emplace_back(Rail{port, port->makeCompletionQueue(kCompletions)});
      rail.bodies = port->makeQueuePair(rail.completions.get(), sending ? kWindow + 1 : 1, sending ? 1 : kWindow + 1);
      std::array<uint8_t, sizeof rail.sequence> random;
      fillRandom(random);  // so that a packet of an earlier connection with these numbers does not fit
      rail.sequence = Reader(random).number<uint32_t>() & kSequenceMask;
      if (!sending) receiveUnread(rail, rail.bodies.get());
    }
    Rail& first = rails_[0];
    shorts_ = first.port->makeQueuePair(first.completions.get(), kShortSends + 1, arrivals_ + 1);
    if (!sending) receiveUnread(first, shorts_.get());
    for (unsigned place = 0; place < arrivals_; ++place) receiveShort(place);
    requireIntact();
  }

  ~VerbsQueuePairs() override {
    if (!stop()) std::ignore = memory_.release();
  }

  std::vector<uint8_t> address() const override {
    std::vector<uint8_t> bytes(addressBytes());
    Writer writer(bytes);
    writer.number(firstNic_).number(shorts_->qp_num);
    for (const Rail& rail : rails_)
      rail.port->address().write(writer.number(rail.bodies->qp_num).number(rail.sequence));
    return bytes;
  }

  void meet(ConstBytes address) override {
    if (address.size() != addressBytes()) throw Error(Error::kRemote, "the peer sent a bad address for verbs");
    Reader reader(address.subspan(1));
    const auto peerShorts = reader.number<uint32_t>();
    for (Rail& rail : rails_) {
      const auto peerBodies = reader.number<uint32_t>(), peerSequence = reader.number<uint32_t>() & kSequenceMask;
      const PortAddress peer = PortAddress::read(reader);
      const bool first = &rail == rails_.data();
      try {
        if (first) rail.port->connect(shorts_.get(), rail.sequence, peer, peerShorts, peerSequence);
        rail.port->connect(rail.bodies.get(), rail.sequence, peer, peerBodies, peerSequence);
        rail.peer = peer;
      } catch (const Error& error) {
        if (first) throw;
        logInfo(error.what());
      }
    }
  }

  void startTrial(RailSet wanted) override {
    for (unsigned number = 0; number < rails_.size(); ++number) {
      Rail& rail = rails_[number];
      if (!(wanted >> number & 1) || !rail.peer) continue;
      ibv_sge zeros = entryFor(rail.port->zeros().memory, rail.port->zeros().key);
      if (number == 0) send(rail, shorts_.get(), idOf(kShortTrial), &zeros, 1);
      send(rail, rail.bodies.get(), idOf(kBodyTrial), &zeros, 1);
      rail.trials = number == 0 ? 2 : 1;
      trial_.pending |= 1U << number;
    }
    requireIntact();
  }

  Trial pollTrial() override {
    for (unsigned number = 0; number < rails_.size(); ++number) {
      Rail& rail = rails_[number];
      const unsigned bit = 1U << number;
      for (ibv_wc done{}; trial_.pending & bit && ibv_poll_cq(rail.completions.get(), 1, &done) == 1;) {
        const auto kind = static_cast<uint8_t>(done.wr_id);
        const bool passed = done.status == IBV_WC_SUCCESS && (kind == kShortTrial || kind == kBodyTrial);
        if (passed && --rail.trials > 0) continue;
        trial_.pending &= ~bit;
        if (passed) trial_.passed |= bit;
      }
    }
    return trial_;
  }

  std::string describeRail(unsigned number) const override { return describe(rails_.at(number)); }

  void keepRails(RailSet kept) override {
    std::vector<Rail> left;
    for (unsigned number = 0; number < rails_.size(); ++number) {
      if (number == 0 || kept >> number & 1) left.push_back(std::move(rails_[number]));
    }
    rails_ = std::move(left);
  }

  void admit(Bytes staging) override {
    for (Rail& rail : rails_) rail.staging = rail.port->share(staging);
  }

  void admitDevice(const DeviceStaging& staging) override {
    if (!std::ranges::all_of(rails_, [&](const Rail& rail) { return staging.suits(rail.port->nic()); })) return;
    for (Rail& rail : rails_) {
      const std::optional<Registered> device = rail.port->share(staging);
      if (!device) return;
      rail.device = *device;
      if (sending_ || !staging.needsFlush) continue;
      rail.flushes = rail.port->makeQueuePair(rail.completions.get(), kWindow, kWindow);
      rail.port->connect(rail.flushes.get(), rail.sequence, rail.port->address(), rail.flushes->qp_num, rail.sequence);
    }
    reachesDevice_ = true;
  }

  bool reachesDevice() const override { return reachesDevice_; }

  void poll() noexcept override {
    for (Rail& rail : rails_) {
      std::array<ibv_wc, kShortSends> done;
      const int count = ibv_poll_cq(rail.completions.get(), done.size(), done.data());
      if (count < 0) noteFailure(rail, {.cause = EIO});
      for (int i = 0; i < count; ++i) complete(rail, done[i]);
      if (!rail.unflushed.empty()) flush(rail);
    }
  }

  void requireIntact() const override {
    if (!failure_) return;
    const Rail& rail = rails_[failure_->rail];
    const Library& verbs = rail.port->verbs;
    if (failure_->cause != 0) {
      throw Error(Error::kSystem, "verbs failed on the way ", describe(rail), ": ", describeErrno(failure_->cause));
    }
    throw Error(Error::kRemote, "verbs failed on the way ", describe(rail), ": ",
                verbs.ibv_wc_status_str(failure_->status),
                failure_->status == IBV_WC_RETRY_EXC_ERR && rail.port->active() ? ", so packets are being lost" : "");
  }

  uint64_t completions() const override { return completions_; }
  bool awaitsAcknowledgement() const override {
    return shortsAcknowledged_ < shortsSent_ || (sending_ && bodiesPopped_ < bodiesStarted_) ||
           std::ranges::any_of(rails_, [](const Rail& rail) { return rail.flushesDone < rail.flushesSent; });
  }

  bool canSendShort() const override { return shortsSent_ - shortsAcknowledged_ < kShortSends; }

  void sendShort(ConstBytes header, Bytes rest) noexcept override {
    const Bytes line = bytesOf(memory_).subspan(shortsSent_++ % kShortSends * kLineBytes, kHeaderBytes);
    std::memcpy(line.data(), header.data(), kHeaderBytes);
    std::array<ibv_sge, 2> parts = {entryFor(line, region_->lkey), entryFor(rest, rails_[0].staging.key)};
    send(rails_[0], shorts_.get(), idOf(kShortSent), parts.data(), rest.empty() ? 1 : 2);
  }

  uint64_t shortsAcknowledged() const override { return shortsAcknowledged_; }

  std::optional<ConstBytes> peekShort() const override {
    if (shortsPopped_ == shortsArrived_) return std::nullopt;
    const unsigned place = shortsPopped_ % arrivals_;
    return arrivalAt(place).first(arrivalSizes_[place]);
  }

  void popShort() noexcept override { receiveShort(shortsPopped_++ % arrivals_); }

  void startBody(Bytes buffer) noexcept override {
    Rail& rail = rails_[std::exchange(nextRail_, nextRail_ + 1 == rails_.size() ? 0 : nextRail_ + 1)];
    const unsigned place = bodiesStarted_++ % kWindow;
    const bool onDevice = liesIn(buffer, rail.device.memory);
    bodies_[place] = {buffer, &rail, onDevice};
    ibv_sge part = entryFor(buffer, onDevice ? rail.device.key : rail.staging.key);
    if (sending_) return send(rail, rail.bodies.get(), idOf(kBody, place), &part, buffer.empty() ? 0 : 1);
    receive(rail, rail.bodies.get(), idOf(kBody, place), part);
  }

  std::optional<size_t> peekBody() const override {
    const Body& body = bodies_[bodiesPopped_ % kWindow];
    return bodiesPopped_ < bodiesStarted_ && body.rail->flushesDone >= body.flushes ? std::optional(body.buffer.size())
                                                                                    : std::nullopt;
  }

  void popBody() noexcept override { ++bodiesPopped_; }

  // Once a queue pair has been destroyed, its NIC has let go of every buffer.
  bool stop() noexcept override {
    const auto destroy = [&](Owned<ibv_qp>& queuePair) {
      if (queuePair) quiet_ &= queuePair.get_deleter().function(queuePair.release()) == 0;
    };
    destroy(shorts_);
    for (Rail& rail : rails_) {
      destroy(rail.bodies);
      destroy(rail.flushes);
    }
    return quiet_;
  }

 private:
  struct Body {
    Bytes buffer;  // cut to the message's size once that has arrived
    const Rail* rail = nullptr;
    bool onDevice = false;
    uint64_t flushes = UINT64_MAX;  // it is done once its rail has done so many
  };
  struct Failure {
    ibv_wc_status status = IBV_WC_SUCCESS;
    int cause = 0;  // of a call that failed
    size_t rail = 0;
  };

  size_t addressBytes() const { return 5 + rails_.size() * (8 + PortAddress::kBytes); }
  Bytes arrivalAt(unsigned place) const {
    return bytesOf(memory_).subspan(kShortSends * kLineBytes + place * arrivalBytes_, arrivalBytes_);
  }

  static std::string describe(const Rail& rail) {
    return concat("from ", rail.port->nic().name, rail.port->active() ? "" : ", which is down,", " to ",
                  rail.peer ? rail.peer->text() : "the peer");
  }

  // An error flushes the queue pair's other requests, which may be reported before it.
  void noteFailure(const Rail& rail, Failure failure) noexcept {
    failure.rail = &rail - rails_.data();
    if (!failure_ || failure_->status == IBV_WC_WR_FLUSH_ERR) failure_ = failure;
  }

  void send(const Rail& rail, ibv_qp* queuePair, uint64_t id, ibv_sge* parts, int count) noexcept {
    ibv_send_wr request{.wr_id = id, .sg_list = parts, .num_sge = count, .opcode = IBV_WR_SEND}, *refused = nullptr;
    if (const int cause = ibv_post_send(queuePair, &request, &refused)) noteFailure(rail, {.cause = cause});
  }

  void receive(const Rail& rail, ibv_qp* queuePair, uint64_t id, ibv_sge part) noexcept {
    ibv_recv_wr request{.wr_id = id, .sg_list = &part, .num_sge = 1}, *refused = nullptr;
    if (const int cause = ibv_post_recv(queuePair, &request, &refused)) noteFailure(rail, {.cause = cause});
  }

  void receiveUnread(const Rail& rail, ibv_qp* queuePair) noexcept {
    receive(rail, queuePair, idOf(kUnread), entryFor(rail.port->sink().memory, rail.port->sink().key));
  }

  void receiveShort(unsigned place) noexcept {
    receive(rails_[0], shorts_.get(), idOf(kShortArrived, place), entryFor(arrivalAt(place), region_->lkey));
  }

  // A PCIe read does not overtake earlier writes, so once the NIC has read from the GPU, its writes are there. NCCL
  // makes it read with an RDMA READ, which needs remote access. Sending a byte to ourselves needs none. One
  // read serves all bodies that came before it.
  void flush(Rail& rail) noexcept {
    ibv_sge byte = entryFor(std::exchange(rail.unflushed, {}).last(1), rail.device.key);
    receiveUnread(rail, rail.flushes.get());
    send(rail, rail.flushes.get(), idOf(kFlushed), &byte, 1);
    ++rail.flushesSent;
  }

  void complete(Rail& rail, const ibv_wc& done) noexcept {
    if (done.status != IBV_WC_SUCCESS) return noteFailure(rail, {done.status});
    ++completions_;
    const unsigned place = done.wr_id >> 8;
    switch (static_cast<uint8_t>(done.wr_id)) {
      case kShortSent:
        ++shortsAcknowledged_;
        break;
      case kShortArrived:
        arrivalSizes_[place] = std::min<size_t>(done.byte_len, arrivalBytes_);
        ++shortsArrived_;
        break;
      case kBody: {
        Body& body = bodies_[place];
        if (!sending_) body.buffer = body.buffer.first(std::min<size_t>(done.byte_len, body.buffer.size()));
        const bool visible = !rail.flushes || !body.onDevice || body.buffer.empty();
        body.flushes = visible ? 0 : rail.flushesSent + 1;
        if (!visible) rail.unflushed = body.buffer;
        break;
      }
      case kFlushed:
        ++rail.flushesDone;
        break;
      default:
        break;
    }
  }

  const uint8_t firstNic_;
  const bool sending_;
  const unsigned arrivals_;    // how many receives of short messages are posted
  const size_t arrivalBytes_;  // of each
  Pages memory_;               // a line for each header that is sent, and then those receives' buffers
  const Owned<ibv_mr> region_;
  std::vector<Rail> rails_;
  Owned<ibv_qp> shorts_;

  Trial trial_;
  bool reachesDevice_ = false, quiet_ = true;
  std::optional<Failure> failure_;
  uint64_t completions_ = 0, shortsSent_ = 0, shortsAcknowledged_ = 0, shortsArrived_ = 0, shortsPopped_ = 0;
  std::array<size_t, kShortSends> arrivalSizes_{};
  uint64_t bodiesStarted_ = 0, bodiesPopped_ = 0;
  std::array<Body, kWindow> bodies_;
  size_t nextRail_ = 0;
};

}  // namespace

std::unique_ptr<QueuePairs> openQueuePairs(const std::vector<Port*>& ports, uint8_t firstNic, bool sending) {
  return std::make_unique<VerbsQueuePairs>(ports, firstNic, sending);
}

}  // namespace hushring::verbs
