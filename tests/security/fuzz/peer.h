// A peer that holds the keys and seals whatever it likes, and the networks that it talks to.
#pragma once

#include <sys/eventfd.h>

#include "net/network.h"
#include "net/transport/inner/inner_fabric.h"
#include "net/transport/ucx/ucx_fabric.h"
#include "security/fuzz/input.h"

namespace hushring::fuzz {

inline const Address kLoopback{.ip = {127, 0, 0, 1}}, kSecondRail{.ip = {127, 0, 0, 2}};
inline const Address kWellKnown{.ip = kLoopback.ip, .port = 7000};

// A job's key, or that of the party with this number.
inline JobKey keyOf(unsigned party = 0) {
  return JobKey::parse(asBytes(concat(std::string(42, 'b' + party), "A=")), "a test's key");
}

inline Settings baseSettings() { return {.cipher = Cipher::kAes256Gcm, .timeout = kTimeout, .poolBytes = 8 << 20}; }

inline Network* makeNetwork(const Settings& settings, Transports accepted) {
  Transport transport{accepted};
  for (const Address& host : {kLoopback, kSecondRail}) transport.nics.push_back({.address = host, .pciPath = "pci"});
  if (accepted == kInnerPlugin) transport.fabric = inner::openFabric("").fabric;
  if (accepted & kUcx) transport.fabric = ucx::openFabric("", transport.nics, true, "").fabric;
  return new Network(settings, keyOf(), std::move(transport), 1, Network::Striping::kOn);
}

enum Over { kOverTcp, kOverUcx, kOverPlugin, kOverAny };

// Each has two rails, and serves all inputs.
inline Network& networkOver(unsigned over) {
  static const std::array networks = {makeNetwork(baseSettings(), kTcp),
                                      makeNetwork(baseSettings(), Transports(kUcx | kTcp)),
                                      makeNetwork(baseSettings(), kInnerPlugin)};
  return *networks.at(over);
}

// Returns once the reactor has gone round often enough to deal with all that has been written.
inline void settle(Network& network) {
  constexpr unsigned kRounds = 4;
  const Descriptor bell(eventfd(kRounds, EFD_SEMAPHORE | EFD_NONBLOCK)), done(eventfd(0, 0));
  unsigned rounds = 0;
  eventfd_t value = 0;
  const Reactor::Watch watch(network.reactor(), bell.get(), {[&] {
                               if (eventfd_t one = 0; eventfd_read(bell.get(), &one) == 0 && ++rounds == kRounds) {
                                 eventfd_write(done.get(), 1);
                               }
                             }});
  TEMP_FAILURE_RETRY(eventfd_read(done.get(), &value));
}

// In steps that the reactor does not take for a stopped process.
inline void letTicksPass(Network& network, unsigned ticks) {
  for (; ticks > 0; --ticks) {
    passTime(kTimeout / 8);
    settle(network);
  }
}

// A header's fields, with nothing that Header would keep out.
struct Fields {
  using Encoded = std::array<uint8_t, kHeaderFieldBytes>;
  static constexpr uint8_t kNewPayloadKey = 1, kLastUnderKey = 2;

  RecordKind kind{};
  uint8_t flags = 0;
  uint16_t segments = 0;
  uint32_t tag = 0;
  uint64_t bytes = 0;

  bool operator==(const Fields&) const = default;
  bool is(RecordKind wanted) const { return kind == wanted && flags <= (kNewPayloadKey | kLastUnderKey); }

  Seed encode() const {
    return Seed().bytes({static_cast<unsigned>(kind), flags}).number(segments).number(tag).number(bytes);
  }
  Fields bent(Input& input) const {
    Seed encoded = encode();
    input.bend(encoded);
    Reader reader(encoded);
    return {static_cast<RecordKind>(reader.number<uint8_t>()), reader.number<uint8_t>(), reader.number<uint16_t>(),
            reader.number<uint32_t>(), reader.number<uint64_t>()};
  }
};

// One stream of keys.
class Sealer {
 public:
  Sealer(const Secret& root, std::string_view label, Cipher cipher) : ratchet_(root, label, cipher) { nextKey(); }

  void nextKey() {
    key_ = ratchet_.next();
    aead_ = key_.aead();
    counter_ = 0;
  }

  // The text is cut or padded to make a record of this size.
  Buffer record(const Fields& fields, size_t bytes = kHeaderBytes, ConstBytes text = {}) {
    Buffer sealed = fields.encode().raw(text);
    sealed.resize(bytes);
    const Bytes body = Bytes(sealed).first(bytes - kTagBytes);
    aead_->seal(key_.nonce(counter_++, 0), {}, body, body.data(), &sealed[body.size()]);
    if (fields.flags & Fields::kLastUnderKey) nextKey();
    return sealed;
  }

  // A route, whose text and fields come from the input. Returns whether it may be taken for one.
  bool route(Input& input, Buffer& into) {
    const Buffer text = input.text();
    const Fields fields = Fields{.kind = RecordKind::kJoin, .bytes = text.size()}.bent(input);
    append(into, record(fields, kRouteBytes, text));
    return fields.is(RecordKind::kJoin) && fields.bytes <= kRouteBytes - kHeaderBytes;
  }

  Buffer segment(uint64_t message, uint32_t position, size_t bytes, uint8_t filler) const {
    Buffer sealed(kTagBytes + bytes);
    const Bytes text = Bytes(sealed).subspan(kTagBytes);
    std::memset(text.data(), filler, bytes);
    aead_->seal(key_.nonce(message, position), {}, text, text.data(), sealed.data());
    return sealed;
  }

 private:
  KeyRatchet ratchet_;
  TrafficKey key_;
  std::unique_ptr<Aead> aead_;
  uint64_t counter_ = 0;
};

// The peer's end of a socket. The library may hang up at any time, which is no error here.
struct Line {
  static Line to(const Address& address) { return {Socket::connect(address)}; }

  void send(ConstBytes bytes) {
    append(unsent, bytes);
    pump();
  }
  void pump() {
    if (!socket) return;
    try {
      if (!unsent.empty()) unsent.erase(unsent.begin(), unsent.begin() + socket->write(ConstBytes(unsent)));
    } catch (const Error&) {
      unsent.clear();
    }
    try {
      std::array<uint8_t, 8192> part;
      while (const size_t bytes = ended ? 0 : socket->read(Bytes(part))) append(heard, Bytes(part).first(bytes));
    } catch (const Error&) {
      ended = true;
    }
  }
  Buffer take(size_t bytes) {
    Buffer taken = bufferOf(ConstBytes(heard).first(bytes));
    heard.erase(heard.begin(), heard.begin() + bytes);
    return taken;
  }

  std::unique_ptr<Socket> socket;
  Buffer unsent, heard;
  bool ended = false;
};

inline constexpr size_t kOpeningBytes = Preamble::kBytes + kHandshakeMessageBytes;

inline Buffer openingOf(NoiseHandshake& noise, const ListenerId& listener, ConstBytes payload) {
  Buffer opening(kOpeningBytes);
  Preamble{listener}.encode(opening);
  noise.write(payload, Bytes(opening).subspan(Preamble::kBytes));
  return opening;
}

// Takes an opening off the line.
inline Buffer replyTo(Line& line, NoiseHandshake& noise, ConstBytes payload) {
  Hello::Encoded theirs;
  noise.read(ConstBytes(line.take(kOpeningBytes)).subspan(Preamble::kBytes), theirs);
  Buffer reply(1 + payload.size() + kNoiseOverhead, static_cast<uint8_t>(Verdict::kContinue));
  noise.write(payload, Bytes(reply).subspan(1));
  return reply;
}

}  // namespace hushring::fuzz
