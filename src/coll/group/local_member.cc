#include "coll/group/local_member.h"

#include "base/machine.h"
#include "net/connection/search.h"
#include "net/transport/nccl_configuration.h"
#include "net/transport/tcp/routing.h"

namespace hushring {
namespace {

Fingerprint fingerprintOf(const Identity& identity) {
  if (identity.parties.empty()) return identity.key.fingerprint();
  Fingerprint fingerprint;
  Reader(sha256({{identity.parties[0].data(), identity.parties.size() * sizeof(PublicKey)}})).bytes(fingerprint);
  return fingerprint;
}

HearSettings hearSettingsOf(const Settings& settings, const Identity& identity) {
  if (!settings.hear) return {};
  if (!identity.parties.empty()) {
    throw Error(
        Error::kUsage,
        "parties cannot use HUSHRING_ALLREDUCE=hear: every member of a group holds the key to all of its masks");
  }
  return {true, settings.verify, !settings.innerCollNet.empty() && identity.purpose == Binding::Purpose::kCollNet,
          static_cast<uint8_t>(settings.aggregators.size()), settings.rekeyBytes};
}

}  // namespace

Binding Identity::binding(Binding::Purpose use, const Digest& table, uint32_t from, uint32_t to, uint16_t lane) const {
  Binding bound{use, creation, std::vector<uint8_t>(2 * sizeof(Digest) + sizeof from + sizeof to + sizeof lane)};
  Writer(bound.context).bytes(sha256({asBytes(name)})).bytes(table).number(from).number(to).number(lane);
  if (!parties.empty()) bound.pinnedPeer = parties.at(from == rank ? to : from);
  return bound;
}

LocalMember::LocalMember(Network& on, size_t index, const Identity& identity, std::string_view hostId,
                         Algorithm algorithm, Choice allowed, const std::optional<Address>& fixedPort)
    : network(on),
      choice(fixedPort ? Choice::kNone : allowed),
      interface(index),
      row{identity.ranks, on.settings().cipher, algorithm, fingerprintOf(identity)},
      rank_(identity.rank),
      fixedPort_(fixedPort),
      given_(identity.addresses) {
  row.hear = hearSettingsOf(on.settings(), identity);
  fillRandom(row.listeners);
  if (hostId.empty() || !identity.parties.empty()) {
    fillRandom(row.host);
  } else {
    Reader(sha256({asBytes(hostId)})).bytes(row.host);
    row.segment = segment.locator();
  }
  openPort();
}

LocalMember::~LocalMember() {
  const auto lock = network.reactor().lock();
  if (acceptor) acceptor->withdraw(row.listeners);
  acceptor.reset();
}

void LocalMember::useInterfaceToward(const Address& peer) {
  if (choice == Choice::kNone || peer.loopback()) return;
  if (const std::optional<Interface> way = interfaceToward(peer)) moveTo(*way);
}

void LocalMember::moveTo(const Interface& primary) {
  interface = network.railsFrom(primary, choice != Choice::kAny);
  openPort();
}

Address LocalMember::addressOf(uint32_t rank, const Member& member) {
  const auto given = given_.find(rank);
  if (given == given_.end()) return member.address;
  if (const auto known = found_.find(rank); known != found_.end()) return known->second;
  if (const std::optional<Address> literal = literalAddress(given->second)) return found_[rank] = *literal;
  try {
    const Address answering = findListener(given->second, listenerId(member.listeners, {}), network.settings().timeout);
    return found_[rank] = answering;
  } catch (const Error& error) {
    throw Error(error.kind(), "rank ", rank, ": ", error.what());
  }
}

void LocalMember::findAddresses(const MemberTable& table) {
  if (given_.empty()) return;
  // A rank that finds a disagreement leaves, and the search for it would hide that cause.
  for (uint32_t rank = 1; rank < table.size(); ++rank) {
    requireAgreement(Member::decode(table[0]), 0, Member::decode(table[rank]), rank);
  }
  for (uint32_t rank = 0; rank < table.size(); ++rank) {
    if (rank != rank_) addressOf(rank, Member::decode(table[rank]));
  }
}

void LocalMember::openPort() {
  const Rails& rails = network.rails(interface);
  const auto lock = network.reactor().lock();
  const std::shared_ptr<Acceptor> former =
      std::exchange(acceptor, fixedPort_ ? network.acceptor(*fixedPort_) : rails.acceptor(rails.primary.address));
  if (former) former->withdraw(row.listeners);
  acceptor->announce(row.listeners);
  row.address = rails.primary.address.withPort(acceptor->address().port);
}

std::string defaultHostId(const Settings& settings) {
  if (!settings.hostId.empty()) return settings.hostId;
  if (std::string nccl = ncclSetting("NCCL_HOSTID"); !nccl.empty()) return nccl;
  return hostName() + readSystemFile("/proc/sys/kernel/random/boot_id").value_or("");
}

}  // namespace hushring
