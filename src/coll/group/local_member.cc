#include "coll/group/local_member.h"

#include "base/machine.h"
#include "net/transport/nccl_configuration.h"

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
                         Algorithm algorithm, Choice allowed)
    : network(on),
      choice(allowed),
      interface(index),
      row{identity.ranks, on.settings().cipher, algorithm, fingerprintOf(identity)} {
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

void LocalMember::openPort() {
  const Rails& rails = network.rails(interface);
  const auto lock = network.reactor().lock();
  const std::shared_ptr<Acceptor> former = std::exchange(acceptor, rails.acceptor(rails.primary.address));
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
