// The layout of all that precedes a connection's records. docs/reference/protocol.md is the specification.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "crypto/job_key.h"
#include "crypto/noise.h"
#include "crypto/record.h"
#include "net/transport/transport.h"

namespace hushring {

inline constexpr uint16_t kProtocolVersion = 2;

using ListenerId = std::array<uint8_t, 16>;
// How the ids of one group member's listeners begin.
using ListenerPrefix = std::array<uint8_t, 10>;

// What a connection is for. Both ends must say the same, or the handshake fails.
struct Binding {
  enum class Purpose : uint8_t { kNcclNet = 1, kRendezvous = 2, kGroup = 3, kCollNet = 4, kAggregator = 5, kGuard = 6 };

  Purpose purpose = Purpose::kNcclNet;
  uint64_t communicator = 0;     // NCCL's commId, where its ABI has one, or the C API's creation number
  std::vector<uint8_t> context;  // what else a group's connections bind
  // If set, the handshake is Noise KK with this peer, and the endpoint's key is this party's own rather than shared.
  std::optional<PublicKey> pinnedPeer;
  // Forces one rail of TCP, for the library's own short messages, and for a peer that only one port leads to.
  bool light = false;

  NoiseHandshake handshake(Role role, const JobKey& key, const ListenerId& listener) const;
};

// How to reach a listener. Public, and not to be trusted.
struct Handle {
  using Encoded = std::array<uint8_t, 64>;

  Address address;
  ListenerId listener{};
  Fingerprint key{};

  Encoded encode() const;
  // Throws for a handle that is foreign, garbled, or of another protocol version.
  static Handle decode(const Encoded& bytes);
};

// The first bytes on every socket, in clear.
struct Preamble {
  static constexpr size_t kBytes = 27;
  // "hushring" and the version, with which every release's preambles and handles begin.
  static constexpr size_t kFrozenBytes = 10;
  // In place of a socket's number: nothing follows, and the verdict says whether the listener is at this port.
  static constexpr uint8_t kProbe = 128;

  ListenerId listener{};
  uint8_t socket = 0;  // 0 is the control socket, and data sockets count from 1

  void encode(Bytes bytes) const;
  static std::optional<Preamble> decode(ConstBytes bytes);
  // From the first kFrozenBytes. Nothing if they are not Hushring's.
  static std::optional<uint16_t> versionOf(ConstBytes bytes);
};

// The payload of both handshake messages.
struct Hello {
  using Encoded = std::array<uint8_t, 64 + kMaxJobNameBytes>;

  Cipher cipher{};
  uint8_t sockets = 0;  // for data; the initiator chooses
  std::chrono::milliseconds timeout{};
  std::string name;  // host and process, for messages
  Transports transports = kTcp;
  uint8_t rails = 1;  // the most that this end can use
  std::string job;    // empty for an end that has no job's name, which every job accepts

  static Hello ofThisProcess(const Settings& settings, unsigned sockets);
  Encoded encode() const;
  // Throws for a field that is out of range.
  static Hello decode(const Encoded& bytes);

  // Why this end refuses the peer, if both name a job and the names differ.
  std::optional<std::string> jobConflict(const Hello& peer) const;
};

// The listener's first byte on a control socket or a probe. It is not authenticated, so it proves nothing.
enum class Verdict : uint8_t { kContinue = 1, kUnknownListener = 2, kBadHandshake = 3, kOtherVersion = 4 };

// The answer of every release to a preamble of another version: kOtherVersion, and the listener's own.
struct VersionAnswer {
  using Encoded = std::array<uint8_t, 3>;

  static Encoded ours();
  // An error's text that names both versions.
  static std::string explain(ConstBytes answer);
};

// The same text for a version that `who` has shown in another way.
std::string versionsDiffer(std::string_view who, uint16_t version);
// Ends the error about a listener that closes without a verdict, since version 1 has no VersionAnswer.
std::string noteOnHangUp();

inline constexpr size_t kHandshakeMessageBytes = sizeof(Hello::Encoded) + kNoiseOverhead;
// After the preamble, a data socket names its handshake by the hash and proves that it has the keys.
inline constexpr size_t kJoinBytes = sizeof(Digest) + kHeaderBytes;
// A route says where a data socket ends, in a connection over a fabric or over several rails.
inline constexpr size_t kRouteBytes = 1024;
using Routes = std::vector<std::vector<uint8_t>>;  // one for each data socket

inline constexpr size_t kTcpRouteBytes = 19;
std::vector<uint8_t> encodeRoute(const Address& address);
Address decodeRoute(ConstBytes route);

}  // namespace hushring
