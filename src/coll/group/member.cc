#include "coll/group/member.h"

#include "base/error.h"

namespace hushring {
namespace {

constexpr uint8_t kHear = 1, kVerify = 2, kInnerCollNet = 4, kProvisional = 16;

}  // namespace

// A row begins with a handle, which brings the magic number, the version and the address.
Member::Encoded Member::encode() const {
  Handle handle{.address = address, .key = key};
  Writer(handle.listener).bytes(listeners);
  Encoded bytes{};
  Writer(bytes)
      .bytes(handle.encode())
      .number(ranks)
      .number(static_cast<uint8_t>(cipher))
      .number(static_cast<uint8_t>(algorithm))
      .bytes(host)
      .bytes(segment.domain)
      .number(segment.process)
      .number(segment.descriptor)
      .bytes(segment.name)
      .number<uint8_t>(hear.on * kHear | hear.verify * kVerify | hear.innerCollNet * kInnerCollNet |
                       provisional * kProvisional)
      .number(hear.aggregators)
      .number(hear.rekeyBytes);
  return bytes;
}

Member Member::decode(const Encoded& bytes) {
  Reader reader(bytes);
  Handle::Encoded encoded;
  reader.bytes(encoded);
  const Handle handle = Handle::decode(encoded);
  Member member{.key = handle.key, .address = handle.address};
  Reader(handle.listener).bytes(member.listeners);
  member.ranks = reader.number<uint32_t>();
  member.cipher = static_cast<Cipher>(reader.number<uint8_t>());
  const auto algorithm = reader.number<uint8_t>();
  if (algorithm >= kAlgorithmNames.size()) throw Error(Error::kUsage, "the peer's handle is garbled");
  member.algorithm = static_cast<Algorithm>(algorithm);
  reader.bytes(member.host);
  reader.bytes(member.segment.domain);
  member.segment.process = reader.number<uint32_t>();
  member.segment.descriptor = reader.number<uint32_t>();
  reader.bytes(member.segment.name);
  const auto flags = reader.number<uint8_t>();
  member.hear = {(flags & kHear) != 0, (flags & kVerify) != 0, (flags & kInnerCollNet) != 0, reader.number<uint8_t>(),
                 reader.number<uint64_t>()};
  member.provisional = (flags & kProvisional) != 0;
  return member;
}

void requireAgreement(const Member& first, uint32_t firstRank, const Member& second, uint32_t secondRank) {
  const auto require = [&](const char* what, const auto& a, const auto& b) {
    if (a == b) return;
    throw Error(Error::kUsage, "the ranks disagree on ", what, ": rank ", firstRank, " has ", a, " and rank ",
                secondRank, " has ", b);
  };
  require("the number of ranks", first.ranks, second.ranks);
  require("the key, or the parties' public keys, by fingerprint", hex(first.key), hex(second.key));
  require("HUSHRING_CIPHER", cipherName(first.cipher), cipherName(second.cipher));
  require("HUSHRING_ALGO", nameOf(first.algorithm), nameOf(second.algorithm));
  const auto requireSwitch = [&](const char* what, bool HearSettings::* which, std::string_view on,
                                 std::string_view off) {
    require(what, first.hear.*which ? on : off, second.hear.*which ? on : off);
  };
  requireSwitch("HUSHRING_ALLREDUCE", &HearSettings::on, "hear", "gcm");
  requireSwitch("HUSHRING_VERIFY", &HearSettings::verify, "on", "off");
  requireSwitch("HUSHRING_INNER_COLLNET", &HearSettings::innerCollNet, "a library", "none");
  require("the number of servers in HUSHRING_AGGREGATOR", +first.hear.aggregators, +second.hear.aggregators);
  require("HUSHRING_REKEY_BYTES, which HEAR needs alike", first.hear.rekeyBytes, second.hear.rekeyBytes);
}

}  // namespace hushring
