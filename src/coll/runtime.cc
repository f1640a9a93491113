#include "coll/runtime.h"

#include <algorithm>

#include "base/log.h"
#include "base/machine.h"
#include "base/stats.h"
#include "coll/bootstrap/launcher.h"
#include "net/transport/tcp/routing.h"

namespace hushring {
namespace {

LocalMember::Choice choiceOfInterface() {
  if (!interfacesAreNamed()) return LocalMember::Choice::kAny;
  return configuredInterfaces().size() > 1 ? LocalMember::Choice::kAmongNamed : LocalMember::Choice::kNone;
}

// PyTorch's store is at MASTER_ADDR, and the interface that leads there is the likeliest to suit the job.
void useInterfaceTowardLauncher(LocalMember& local) {
  const std::optional<HostAndPort> given = parseHostAndPort(settings().rendezvous);
  const std::string host = given ? given->host : std::string(environmentValue("MASTER_ADDR"));
  if (local.choice == LocalMember::Choice::kNone || host.empty()) return;
  const std::vector<Address> addresses = lookUp({host, 0}).addresses;
  if (!addresses.empty()) local.useInterfaceToward(*std::ranges::min_element(addresses, {}, &Address::ipv6));
}

// Parties have a key and a job each, so what they share is the list of their public keys.
void describeInStats(const Identity& identity) {
  static std::atomic<uint64_t> communicators;
  if (!noteRank(++communicators, identity.rank, identity.ranks)) return;
  if (identity.parties.empty()) return setStatsLabel("key_fingerprint", hex(identity.key.fingerprint()));
  Digest digest{};
  for (const PublicKey& party : identity.parties) digest = sha256({digest, party});
  setStatsLabel("key_fingerprint", hex(ConstBytes(digest).first(sizeof(Fingerprint))));
  setStatsLabel("job", "");
}

}  // namespace

Runtime& Runtime::get() {
  static std::mutex mutex;
  static Runtime* instance = nullptr;
  const std::lock_guard lock(mutex);
  if (!instance || instance->mark_.inherited()) instance = new Runtime;
  return *instance;
}

Runtime::Runtime()
    : network_(settings().forApi(), std::nullopt, configuredInterfaces(), CoreLimits::ofThisProcess().usable(),
               Network::Striping::kOn),
      choice_(choiceOfInterface()) {
  startStats(settings());
  setStatsLabel("engine", "host");
  setStatsLabel("cipher", cipherName(settings().cipher));
  logInfo("transport ", network_.describeTransport());
}

OnDemandGpu& Runtime::gpu(int device) {
  if (settings().engine == EngineChoice::kHost) {
    throw Error(Error::kUsage, "a communicator with a GPU needs the device engine, and HUSHRING_ENGINE is host");
  }
  const std::lock_guard lock(mutex_);
  OnDemandGpu& found = gpus_.try_emplace(device, device, network_).first->second;
  setStatsLabel("engine", "device");
  return found;
}

Identity Runtime::identify(const CommunicatorConfig& config) {
  if (config.rank.has_value() != config.ranks.has_value()) {
    throw Error(Error::kUsage, "give both the rank and the size, or neither");
  }
  const Placement place =
      config.rank && config.ranks ? Placement{*config.rank, *config.ranks} : launcherPlacement(environmentValue);
  if (place.rank >= place.ranks || place.ranks > kMaxRanks) {
    throw Error(Error::kUsage, "rank ", place.rank, " of ", place.ranks, " is impossible; the size is from 1 to ",
                kMaxRanks);
  }

  const std::lock_guard lock(mutex_);
  const auto readKey = [&] {
    // The guard may already have drained that file, if it is a pipe.
    if (config.keyFile == settings().keyFile && !settings().keyFile.empty() && !settings().keyInEnvironment)
      return JobKey::fromSettings(settings());
    if (config.keyFile) return JobKey::read(*config.keyFile);
    return defaultKey_ ? *defaultKey_ : defaultKey_.emplace(JobKey::fromSettings(settings()));
  };
  Identity identity{.name = config.name, .rank = place.rank, .ranks = place.ranks, .key = readKey()};

  for (uint32_t rank = 0; config.publicKeyOf && rank < place.ranks; ++rank) {
    const PublicKey key = parsePublicKey(config.publicKeyOf(rank), concat("the public key of rank ", rank));
    if (std::ranges::count(identity.parties, key) > 0) {
      throw Error(Error::kUsage, "rank ", rank, " has the same public key as an earlier party");
    }
    identity.parties.push_back(key);
  }
  if (config.publicKeyOf && identity.parties[place.rank] != identity.key.publicKey()) {
    throw Error(Error::kUsage, "this party's key has the public key ", formatPublicKey(identity.key.publicKey()),
                ", which is not the one listed for rank ", place.rank);
  }
  identity.addresses = config.addresses;
  identity.creation = config.creation ? *config.creation : creations_[{config.name, place.rank}]++;
  return identity;
}

std::unique_ptr<Communicator> Runtime::join(const CommunicatorConfig& config) {
  if (config.store && config.address) throw Error(Error::kUsage, "give an address or a store, not both");
  if (config.hostId && config.hostId->empty()) throw Error(Error::kUsage, "the host id is empty");
  Identity identity = identify(config);
  OnDemandGpu* const device = config.device ? &gpu(*config.device) : nullptr;
  const Interface& primary = network_.rails(0).primary;
  std::optional<Address> fixedPort;
  if (const auto own = identity.addresses.find(identity.rank); own != identity.addresses.end()) {
    fixedPort = rendezvousAddress(own->second, primary.address);
  }
  LocalMember local(network_, choice_ == LocalMember::Choice::kAny ? network_.railsFrom(primary, false) : 0, identity,
                    config.hostId.value_or(defaultHostId(settings())), settings().algorithm, choice_, fixedPort);

  MemberTable table = {local.row.encode()};
  if (identity.ranks > 1 && config.store) {
    useInterfaceTowardLauncher(local);
    table = rendezvousInStore(*config.store, identity, local);
  } else if (identity.ranks > 1) {
    const std::optional<HostAndPort> given = config.address ? config.address : parseHostAndPort(settings().rendezvous);
    table = rendezvousAtAddress(given ? *given : launcherRendezvous(environmentValue), identity, local);
  }
  local.findAddresses(table);
  describeInStats(identity);
  Workspace& workspace = device ? device->workspace() : network_.hostWorkspace(local.interface);
  return std::make_unique<Communicator>(std::move(identity), std::move(local), table, workspace, device,
                                        Communicator::Options());
}

}  // namespace hushring
