// A receiver, fed data, masked and control records over TCP, UCX's messages and another plugin's.
#pragma once

#include <sys/socket.h>

#include "base/counters.h"
#include "security/fuzz/fabrics.h"
#include "security/fuzz/peer.h"

namespace hushring::fuzz::record {

// A data socket that gives at most so many bytes at once.
class Trickle final : public Stream {
 public:
  Trickle(Wire& wire, size_t most) : wire_(wire), most_(most) {}

  size_t read(std::span<const iovec> parts) override {
    if (wire_.messages.empty() && wire_.ended) throw Error(Error::kRemote, "the stream ended");
    size_t moved = 0;
    for (const iovec& part : parts) {
      for (size_t filled = 0; filled < part.iov_len && moved < most_ && !wire_.messages.empty();) {
        const ConstBytes left = ConstBytes(wire_.messages.front().bytes).subspan(offset_);
        const size_t bytes = std::min({left.size(), part.iov_len - filled, most_ - moved});
        std::copy_n(left.data(), bytes, static_cast<uint8_t*>(part.iov_base) + filled);
        for (size_t* count : {&filled, &moved, &offset_}) *count += bytes;
        if (bytes < left.size()) continue;
        wire_.messages.pop_front();
        offset_ = 0;
      }
    }
    return moved;
  }
  size_t write(std::span<const iovec>) override { fail("a receiver never writes to a data socket"); }
  bool writable() override { return false; }
  bool readable() override { return !wire_.messages.empty(); }

 private:
  Wire& wire_;
  size_t most_, offset_ = 0;
};

// Ties the fabric socket to the last wire.
inline void meetOverUcx(FabricSocket& fabricSocket) {
  wires.back().ucxId = bufferOf(ConstBytes(fabricSocket.address()).first(sizeof(uint64_t)));
  fabricSocket.meet(Seed().number<uint64_t>(wires.size() - 1).bytes({0}));
}

enum Move { kData, kControl, kStray, kEnd, kWait, kPoll, kMoves };

// It follows the protocol beside the receiver, to know which messages must arrive and which must not.
class Sender final : private MaskedMemory {
 public:
  Sender(Input& input, unsigned over) : input_(input), over_(over) {
    const SessionKeys keys({settings_, network_.key(), network_.reactor()}, Role::kResponder, {}, {},
                           {.timeout = kTimeout});
    receiver_ = network_.receiver(0, establish(keys), workspace_);
    if (blocks_) receiver_->blockOnWrongTag();
    for (unsigned count = 1 + input.below(12); count > 0; --count) {
      Receive& receive = receives_.emplace_back();
      receive.buffer.resize(input.number<uint32_t>() % ((kMaxChunkSegments + 2) * kSegmentBytes));
      receive.tag = input.byte();
      receive.region.masked = input.flag() ? this : nullptr;
      receive.request = receiver_->post(receive.region, receive.buffer.data(), receive.buffer.size(), receive.tag);
    }
  }
  ~Sender() {
    receiver_.reset();
    wires.clear();
  }

  bool run() {
    const bool failed = !accepts([&] {
      for (unsigned moves = 0; moves < 100 && !input_.empty(); ++moves) move(static_cast<Move>(input_.below(kMoves)));
      collect();
    });
    require(!honest_ || (!failed && arrived_ == whole_), "what an honest peer sends arrives");
    if (!failed && !blocks_) {
      control_ = {};
      for (Wire& wire : wires) wire.ended = true;
      WhileWaiting waiting([&] { settle(network_); });
      accepts([&] {
        for (collect(); arrived_ < receives_.size(); collect()) waiting.wait();
      });
    }
    for (size_t message = 0; message < receives_.size(); ++message) check(message, false);
    return arrived_ == receives_.size();
  }

 private:
  static constexpr uint8_t kForged = 0xEE;

  struct Receive {
    Buffer buffer;
    uint32_t tag = 0;
    Region region;
    Channel::Request* request = nullptr;
    uint64_t announced = 0, authentic = 0;  // bytes
  };

  static uint8_t fillerOf(size_t message, size_t segment) { return 1 + (message * 19 + segment) % (kForged - 1); }
  bool holds(ConstBytes) const override { return true; }

  Session establish(const SessionKeys& keys) {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "there are descriptors");
    control_.socket = std::make_unique<Socket>(Descriptor(ends[0]), kLoopback);
    auto control = std::make_unique<Socket>(Descriptor(ends[1]), kLoopback);
    const size_t most = input_.byte();
    std::vector<DataSocket> sockets;
    std::vector<std::unique_ptr<FabricSocket>> fabricSockets;
    for (unsigned dataLink = 0, dataLinks = 1 + input_.below(3); dataLink < dataLinks; ++dataLink) {
      headers_.emplace_back(Secret(), concat("hushring headers ", dataLink + 1), settings_.cipher);
      Wire& wire = wires.emplace_back();
      if (over_ == kOverTcp) {
        sockets.push_back(
            {std::make_unique<Trickle>(wire, most ? most * most + 30 : SIZE_MAX), keys.dataHeaders(dataLink + 1)});
        continue;
      }
      FabricSocket& fabricSocket = *fabricSockets.emplace_back(network_.rails(0).open(0, false));
      if (over_ == kOverUcx) meetOverUcx(fabricSocket);
    }
    return over_ == kOverTcp ? keys.establish(std::move(control), std::move(sockets))
                             : keys.establish(std::move(control), std::move(fabricSockets));
  }

  void move(Move which) {
    if (which == kData) return sendData();
    if (which == kPoll) return collect();
    if (which == kControl) return sendControl();
    honest_ = false;
    if (which == kWait) return letTicksPass(network_, input_.below(10));
    Wire& wire = wires[input_.below(wires.size())];
    wire.ended |= which == kEnd;
    untouched_ &= which == kEnd;
    if (which == kStray) wire.messages.push_back({input_.text(), input_.flag(), input_.text()});
  }

  void sendControl() {
    constexpr size_t kControlBytes = 256;
    const Fields fields = Fields{RecordKind::kKeepAlive}.bent(input_);
    Buffer sealed = controls_.record(fields, kControlBytes, input_.text());
    const bool damaged = input_.damage(sealed), cut = sealed.size() < kControlBytes;
    const bool harmless = !damaged && fields.is(RecordKind::kKeepAlive);
    const bool fatal = !cut && !harmless && (damaged || !fields.is(RecordKind::kClose));
    control_.send(sealed);
    settle(network_);
    require(!honest_ || receiver_->control().failed() == fatal,
            "a control record fails a connection only if it should");
    honest_ &= harmless;
  }

  void sendData() {
    if (message_ == receives_.size() || work_ > 4 << 20) return;
    Receive& receive = receives_[message_];
    const RecordKind kind = receive.region.recordKind();
    const uint64_t offset = segment_ * kSegmentBytes, shortBy = input_.number<uint16_t>();
    const uint64_t size = segment_ ? receive.announced : receive.buffer.size() - shortBy % (receive.buffer.size() + 1);
    const auto mostOf = [&](uint64_t bytes) {
      return std::min(divideRoundingUp(bytes - std::min(bytes, offset), kSegmentBytes), kMaxChunkSegments);
    };
    const uint16_t segments = std::min<uint64_t>(1 + input_.below(kMaxChunkSegments), mostOf(size));
    const Fields fields = Fields{kind, 0, segments, receive.tag, size}.bent(input_);
    if (segment_ == 0) receive.announced = fields.bytes;
    const uint64_t most = mostOf(fields.bytes);
    valid_ &= fields.is(kind) && fields.tag == receive.tag && fields.bytes == receive.announced &&
              fields.bytes <= receive.buffer.size() && fields.segments <= most && (fields.segments > 0 || most == 0);

    // The rest is as right as it can be, so that a receiver that let the header pass would go on.
    if (fields.flags & Fields::kNewPayloadKey) payload_.nextKey();
    const size_t dataLink = records_++ % wires.size();
    Buffer sealed = headers_[dataLink].record(fields);
    const unsigned forgery = ~input_.byte() & 0xFF;
    for (unsigned i = 0; i < std::min<unsigned>(fields.segments, kMaxChunkSegments + 1); ++i) {
      if (segment_ * kSegmentBytes >= fields.bytes) break;
      const bool forged = i == forgery && kind == RecordKind::kData;
      append(sealed, nextSegment(fields, forged));
      if (valid_ && !forged) receive.authentic = std::min(fields.bytes, segment_ * kSegmentBytes);
      intact_ &= !forged;
    }
    work_ += sealed.size();
    honest_ &= valid_ && intact_;
    transmit(wires[dataLink], std::move(sealed));
    if (segment_ * kSegmentBytes < fields.bytes) return;
    whole_ += valid_ && intact_;
    ++message_;
    segment_ = 0;
  }

  Buffer nextSegment(const Fields& fields, bool forged) {
    const uint64_t left = fields.bytes - segment_ * kSegmentBytes, bytes = std::min(left, kSegmentBytes);
    const uint8_t filler = forged ? kForged : fillerOf(message_, segment_);
    Buffer sealed = payload_.segment(message_, segment_++ | (bytes == left ? kLastSegmentBit : 0), bytes, filler);
    sealed[0] ^= forged;
    if (fields.kind != RecordKind::kMasked) return sealed;
    sealed.resize(bytes);
    std::memset(sealed.data(), filler, bytes);
    return sealed;
  }

  void transmit(Wire& wire, Buffer sealed) {
    Buffer body;
    if (over_ != kOverTcp) {
      const bool isLong = sealed.size() + sizeof(uint32_t) > FabricSocket::kMaxHeadBytes;
      const ConstBytes head = ConstBytes(sealed).first(isLong ? kHeaderBytes : sealed.size());
      for (size_t at = head.size(); at < sealed.size(); at += kTagBytes + kSegmentBytes) {
        body.resize(divideRoundingUp(body.size(), kStagingSlotBytes) * kStagingSlotBytes);
        append(body, ConstBytes(sealed).subspan(at, std::min(sealed.size() - at, kTagBytes + kSegmentBytes)));
      }
      sealed = Seed().number<uint32_t>(sealed.size() - head.size()).raw(head);
    }
    const bool hasBody = !body.empty();
    for (Buffer* part : {&sealed, &body}) untouched_ &= !input_.damage(*part);
    honest_ &= untouched_;
    wire.messages.push_back({std::move(sealed)});
    if (hasBody) wire.messages.push_back({std::move(body), true});
  }

  // Until nothing moves. One call may only take a header, or start a transfer.
  void collect() {
    for (unsigned idle = 0; idle < 3 && arrived_ < receives_.size(); ++idle) {
      const uint64_t before = counted(Counter::kWireBytesReceived);
      if (const std::optional<uint64_t> bytes = receiver_->test(*receives_[arrived_].request)) {
        require(arrived_ < whole_ && bytes == receives_[arrived_].announced, "only a whole, valid message arrives");
        check(arrived_++, true);
        idle = 0;
      }
      if (counted(Counter::kWireBytesReceived) != before) idle = 0;
    }
  }

  // Masked bytes are checked only after they are unmasked, so the network may change them here.
  void check(size_t message, bool arrived) const {
    const Receive& receive = receives_[message];
    const auto allAre = [](ConstBytes bytes, uint8_t value) {
      return bytes.empty() || (bytes[0] == value && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
    };
    if (receive.region.masked && (!untouched_ || !arrived)) return;
    const ConstBytes sent = ConstBytes(receive.buffer).first(receive.authentic);
    require(allAre(ConstBytes(receive.buffer).subspan(sent.size()), 0), "nothing is stored beyond what is authentic");
    for (size_t at = 0; at < sent.size(); at += kSegmentBytes) {
      const ConstBytes segment = sent.subspan(at, std::min(sent.size() - at, kSegmentBytes));
      require(allAre(segment, fillerOf(message, at / kSegmentBytes)) || (!arrived && allAre(segment, 0)),
              "only verified bytes are stored");
    }
  }

  Input& input_;
  const unsigned over_;
  const bool blocks_ = input_.flag();
  Network& network_ = networkOver(over_);
  const Settings settings_{.cipher = input_.flag() ? Cipher::kAes128Gcm : Cipher::kAes256Gcm, .timeout = kTimeout};
  // The smaller pool lends too few staging slots for a whole record.
  Workspace workspace_{network_.hostWorkspace().pool.memory().first(input_.flag() ? 1 << 20 : baseSettings().poolBytes),
                       network_.threadPool(), nullptr, network_.exposure()};
  std::deque<Receive> receives_;
  std::unique_ptr<Receiver> receiver_;

  Line control_;
  Sealer payload_{Secret(), "hushring payload", settings_.cipher};
  Sealer controls_{Secret(), "hushring control", settings_.cipher};
  std::deque<Sealer> headers_;
  size_t message_ = 0, segment_ = 0, records_ = 0, work_ = 0;
  size_t whole_ = 0, arrived_ = 0;  // messages
  // So far: every header has kept to the protocol; no segment was forged; the network changed nothing; all was well.
  bool valid_ = true, intact_ = true, untouched_ = true, honest_ = true;
};

// All that a sender reads, apart from control records.
inline bool grantCredits(Input& input) {
  Wire& wire = wires.emplace_back();
  const bool accepted = accepts([&] {
    const std::unique_ptr<FabricSocket> fabricSocket = networkOver(kOverUcx).rails(0).open(0, true);
    meetOverUcx(*fabricSocket);
    for (unsigned heads = 0; !input.empty();) {
      wire.messages.push_back({{}, input.flag(), input.text()});
      const unsigned before = heads;
      while (fabricSocket->start(FabricSocket::kHead, {}))
        require(++heads - before <= 2 * kUcxWindow, "a sender keeps to its window");
    }
  });
  wires.clear();
  return accepted;
}

inline bool run(Input& input) {
  const unsigned over = input.below(kOverAny + 1);
  return over == kOverAny ? grantCredits(input) : Sender(input, over).run();
}

inline std::vector<Buffer> seeds() {
  std::vector<Buffer> all = {Seed().bytes({kOverAny, 0}).text(Seed().bytes({2}).number<uint32_t>(4))};
  for (const unsigned over : {kOverTcp, kOverUcx, kOverPlugin}) {
    for (const std::vector<uint32_t>& sizes :
         {std::vector<uint32_t>{0, 1, 100, 9, 8, 7, 6, 5, 4, 3}, {40, 5000}, {3 * kSegmentBytes + 1}}) {
      const unsigned count = sizes.size();
      Seed seed = Seed().bytes({over, 0, count % 2, count % 2, 0, count == 2, count - 1});
      for (const uint32_t size : sizes) seed.number(size).bytes({7, size == 100 || size == 5000});
      seed.bytes({kControl}).unbent(kHeaderFieldBytes).text(asBytes("why")).undamaged();
      for (unsigned i = 0; i < std::max(count, 2U); ++i) {
        seed.bytes({kData, 0, 0, 1, kHeaderFieldBytes}).raw(Fields{.flags = static_cast<uint8_t>(i % 4)}.encode());
        seed.bytes({0}).undamaged().undamaged();
      }
      all.push_back(seed);
    }
  }
  return all;
}

}  // namespace hushring::fuzz::record
