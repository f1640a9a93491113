// Both ends of the guard's handshake, in pieces of any size, and the records that follow it.
#pragma once

#include "guard/core/handshake.h"
#include "security/fuzz/peer.h"

namespace hushring::fuzz::guarded {

using guard::Handshake;

inline guard::Hello helloFrom(Input& input) {
  guard::Hello hello = {.listener = {false, {192, 0, 2, 7}, 40'000}};
  input.bend(Bytes(hello.listener.ip).first(4));
  hello.listener.port += input.byte();
  hello.anyAddress = input.flag();
  hello.job = std::string(asText(input.text()).substr(0, kMaxJobNameBytes));
  return hello;
}

// Carries one message, and says whether it arrived as it was sent. An end that has failed takes nothing more.
inline bool carry(Input& input, Handshake& from, Handshake& to, bool& failed) {
  const Buffer sent = from.output();
  Buffer bytes = sent;
  input.bend(bytes);
  input.damage(bytes);
  const size_t piece = input.byte() + 1;
  for (ConstBytes rest = bytes; !rest.empty() && !failed && !to.done() && !to.turnedAway();) {
    const size_t size = std::min({piece, rest.size(), to.space().size()});
    require(size > 0, "an unfinished handshake can take bytes");
    Reader reader(rest);
    reader.bytes(to.space().first(size));
    rest = reader.rest();
    failed = !accepts([&] { to.take(size); });
  }
  return bytes == sent;
}

// The writer's own records, which the network may damage.
inline bool carryRecords(Input& input, guard::RecordWriter& writer, guard::RecordReader& reader) {
  Buffer written, wire, read;
  for (unsigned records = input.below(8); records > 0; --records) {
    Buffer payload = input.text();
    payload.resize(input.number<uint16_t>() % guard::kMaxPayloadBytes + 1);
    append(written, payload);
    Buffer sealed(payload.size() + guard::kPayloadOverhead);
    std::ranges::copy(payload, &sealed[guard::kPayloadOffset]);
    writer.sealPayload(sealed);
    append(wire, sealed);
  }
  wire.resize(wire.size() + kHeaderBytes);
  writer.sealBare(RecordKind::kClose, Bytes(wire).last(kHeaderBytes));
  const bool damaged = input.damage(wire);

  bool closed = false;
  accepts([&] {
    for (Cursor<Bytes> rest(wire); !closed && rest.rest().size() >= reader.nextBytes();) {
      const auto [kind, payload] = reader.open(rest.take(reader.nextBytes()));
      append(read, payload);
      closed = kind == RecordKind::kClose;
    }
  });
  require(asText(written).starts_with(asText(read)), "only what was written is read");
  require(closed == !damaged && (!closed || read == written), "the close comes after all bytes, or not at all");
  return closed;
}

// A peer with the keys, which seals any header.
inline void readAnyRecords(Input& input) {
  const Secret root;
  HeaderStream peer(KeyRatchet(root, "hushring guard", Cipher::kAes256Gcm), kMinRekeyBytes);
  guard::RecordReader reader(root);
  accepts([&] {
    for (RecordKind kind = RecordKind::kData; kind == RecordKind::kData && !input.empty();) {
      require(reader.nextBytes() <= kHeaderBytes + guard::kMaxPayloadBytes, "a record fits the buffer");
      Buffer record(reader.nextBytes());
      peer.seal({.kind = static_cast<RecordKind>(input.byte()), .bytes = input.number<uint64_t>()}, record);
      kind = reader.open(record).kind;
    }
  });
}

inline bool run(Input& input) {
  const JobKey key = keyOf(), callersKey = keyOf(input.flag());
  const guard::Hello dialled = helloFrom(input), reached = helloFrom(input);
  Handshake caller(Role::kInitiator, callersKey, dialled, kMinRekeyBytes);
  Handshake listener(Role::kResponder, key, reached, kMinRekeyBytes);
  const bool mayJoin = key.fingerprint() == callersKey.fingerprint() &&
                       ((reached.anyAddress && dialled.anyAddress) || reached.listener == dialled.listener) &&
                       (reached.job.empty() || dialled.job.empty() || reached.job == dialled.job);

  bool callerFailed = false, listenerFailed = false;
  bool intact = carry(input, caller, listener, listenerFailed);
  intact &= carry(input, listener, caller, callerFailed);
  intact &= carry(input, caller, listener, listenerFailed);
  require(listener.done() == (mayJoin && intact), "the listener admits exactly the caller that may join");
  intact &= carry(input, listener, caller, callerFailed);
  require(caller.done() == (mayJoin && intact), "the caller connects exactly when it is admitted");
  if (!caller.done()) return false;

  guard::Streams callers = std::move(caller).finish(), listeners = std::move(listener).finish();
  const bool accepted =
      carryRecords(input, callers.out, listeners.in) && carryRecords(input, listeners.out, callers.in);
  readAnyRecords(input);
  return accepted;
}

inline std::vector<Buffer> seeds() {
  Seed seed = Seed().bytes({0});
  for (int end = 0; end < 2; ++end) seed.unbent(4).bytes({0, 0}).text(asBytes("job"));
  for (const unsigned piece : {255, 0, 6, 40}) seed.unbent(12).undamaged().bytes({piece});
  for (int end = 0; end < 2; ++end) {
    seed.bytes({2})
        .text(asBytes("short"))
        .number<uint16_t>(4)
        .text(asBytes("long"))
        .number<uint16_t>(32'751)
        .undamaged();
  }
  for (const unsigned kind : {2, 2, 4}) seed.bytes({kind}).number<uint64_t>(9);
  return {seed};
}

}  // namespace hushring::fuzz::guarded
