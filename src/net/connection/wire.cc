#include "net/connection/wire.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"

namespace hushring {
namespace {

constexpr std::string_view kMagic = "hushring";
constexpr size_t kChecksumBytes = 8;
constexpr size_t kNameBytes = 56;

void writePadded(Writer& writer, std::string_view text, size_t bytes) {
  Writer(writer.take(bytes)).bytes(asBytes(text.substr(0, bytes)));
}

std::string_view readPadded(Reader& reader, size_t bytes) {
  const std::string_view text = asText(reader.take(bytes));
  return text.substr(0, text.find('\0'));
}

// Detects accidental corruption only, so that a garbled address is an error rather than a connection to another host.
Digest checksum(const Handle::Encoded& bytes) {
  return sha256({ConstBytes(bytes).first(bytes.size() - kChecksumBytes)});
}

}  // namespace

NoiseHandshake Binding::handshake(Role role, const JobKey& key, const ListenerId& listener) const {
  constexpr size_t kFixedBytes = 35;
  std::vector<uint8_t> prologue(kFixedBytes + context.size());
  Writer(prologue)
      .bytes(asBytes(kMagic))
      .number(kProtocolVersion)
      .number(static_cast<uint8_t>(purpose))
      .bytes(listener)
      .number(communicator)
      .bytes(context);
  return pinnedPeer ? NoiseHandshake::kk(role, key.privateKey(), *pinnedPeer, prologue)
                    : NoiseHandshake::nnPsk0(key.secret(), prologue);
}

Handle::Encoded Handle::encode() const {
  Encoded bytes{};
  Writer(bytes)
      .bytes(asBytes(kMagic))
      .number(kProtocolVersion)
      .number<uint8_t>(address.ipv6 ? 6 : 4)
      .bytes(address.ip)
      .number(address.port)
      .bytes(listener)
      .bytes(key);
  std::copy_n(checksum(bytes).begin(), kChecksumBytes, bytes.end() - kChecksumBytes);
  return bytes;
}

Handle Handle::decode(const Encoded& bytes) {
  Reader reader(bytes);
  if (asText(reader.take(kMagic.size())) != kMagic) {
    throw Error(Error::kUsage,
                "the peer's handle is not Hushring's: the peer uses another network, or the handle is garbled. Every "
                "rank needs NCCL_NET_PLUGIN=hushring and NCCL_NET=hushring");
  }
  if (const auto version = reader.number<uint16_t>(); version != kProtocolVersion) {
    throw Error(Error::kUsage, versionsDiffer("the peer's handle", version));
  }
  const auto family = reader.number<uint8_t>();
  if (!std::equal(bytes.end() - kChecksumBytes, bytes.end(), checksum(bytes).begin()) || (family != 4 && family != 6)) {
    throw Error(Error::kUsage, "the peer's handle is garbled");
  }
  Handle handle;
  handle.address.ipv6 = family == 6;
  reader.bytes(handle.address.ip);
  handle.address.port = reader.number<uint16_t>();
  reader.bytes(handle.listener);
  reader.bytes(handle.key);
  return handle;
}

void Preamble::encode(Bytes bytes) const {
  Writer(bytes).bytes(asBytes(kMagic)).number(kProtocolVersion).bytes(listener).number(socket);
}

std::optional<Preamble> Preamble::decode(ConstBytes bytes) {
  if (versionOf(bytes) != kProtocolVersion) return {};
  Reader reader(bytes.subspan(kFrozenBytes));
  Preamble preamble;
  reader.bytes(preamble.listener);
  preamble.socket = reader.number<uint8_t>();
  return preamble;
}

std::optional<uint16_t> Preamble::versionOf(ConstBytes bytes) {
  Reader reader(bytes);
  if (asText(reader.take(kMagic.size())) != kMagic) return {};
  return reader.number<uint16_t>();
}

VersionAnswer::Encoded VersionAnswer::ours() {
  Encoded bytes{};
  Writer(bytes).number(static_cast<uint8_t>(Verdict::kOtherVersion)).number(kProtocolVersion);
  return bytes;
}

std::string VersionAnswer::explain(ConstBytes answer) {
  const auto version = Reader(answer.subspan(1)).number<uint16_t>();
  return version == kProtocolVersion ? "the peer read another protocol version than was sent: bytes were changed"
                                     : versionsDiffer("the peer", version);
}

std::string versionsDiffer(std::string_view who, uint16_t version) {
  return concat(who, " has protocol version ", version, " and this release speaks ", kProtocolVersion,
                "; use one release on every node");
}

std::string noteOnHangUp() {
  return concat(" (so does Hushring 0.1.0, which has protocol version 1 where this release speaks ", kProtocolVersion,
                ')');
}

Hello Hello::ofThisProcess(const Settings& settings, unsigned sockets) {
  return {.cipher = settings.cipher,
          .sockets = static_cast<uint8_t>(sockets),
          .timeout = settings.timeout,
          .name = processName(hostName(), getpid()),
          .job = settings.job};
}

Hello::Encoded Hello::encode() const {
  Encoded bytes{};
  Writer writer(bytes);
  writer.number(static_cast<uint8_t>(cipher)).number(sockets).number(static_cast<uint32_t>(timeout.count()));
  writer.number<uint8_t>(transports).number(rails);
  writePadded(writer, name, kNameBytes);
  writePadded(writer, job, kMaxJobNameBytes);
  return bytes;
}

Hello Hello::decode(const Encoded& bytes) {
  Reader reader(bytes);
  Hello hello;
  hello.cipher = static_cast<Cipher>(reader.number<uint8_t>());
  hello.sockets = reader.number<uint8_t>();
  hello.timeout = std::chrono::milliseconds(reader.number<uint32_t>());
  hello.transports = static_cast<Transports>(reader.number<uint8_t>());
  hello.rails = std::max<uint8_t>(reader.number<uint8_t>(), 1);
  hello.name = printable(readPadded(reader, kNameBytes));
  hello.job = readPadded(reader, kMaxJobNameBytes);
  if (hello.sockets < 1 || hello.sockets > kMaxSockets || hello.timeout.count() < 100) {
    throw Error(Error::kRemote, "the peer asks for ", +hello.sockets, " sockets and a time-out of ",
                hello.timeout.count(), " ms; the limits are 1 to ", kMaxSockets, " and at least 100");
  }
  return hello;
}

std::optional<std::string> Hello::jobConflict(const Hello& peer) const {
  if (job.empty() || peer.job.empty() || job == peer.job) return {};
  return concat("the job is \"", printable(job), "\" here and \"", printable(peer.job), "\" on ", peer.name,
                "; if they are one job, give every rank the same HUSHRING_JOB");
}

std::vector<uint8_t> encodeRoute(const Address& address) {
  std::vector<uint8_t> route(kTcpRouteBytes);
  Writer(route).number<uint8_t>(address.ipv6 ? 6 : 4).bytes(address.ip).number(address.port);
  return route;
}

Address decodeRoute(ConstBytes route) {
  if (route.size() != kTcpRouteBytes || (route[0] != 4 && route[0] != 6)) {
    throw Error(Error::kRemote, "the peer sent a route that is no IP address");
  }
  Reader reader(route);
  Address address{.ipv6 = reader.number<uint8_t>() == 6};
  reader.bytes(address.ip);
  address.port = reader.number<uint16_t>();
  return address;
}

}  // namespace hushring
