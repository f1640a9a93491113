// The checks of the NICs, and of what lies beyond them.
#include <iomanip>

#include "base/machine.h"
#include "cli/doctor/checks.h"
#include "cli/doctor/trial.h"
#include "coll/aggregator/protocol.h"
#include "nccl/variables.h"
#include "net/transport/discovery.h"
#include "tune/link_timing.h"
#include "tune/peer_bootstrap.h"

namespace hushring::cli {
namespace {

constexpr std::string_view kPurpose = "hushring doctor 2";  // the number is the version of the doctors' message format
constexpr std::chrono::milliseconds kAggregatorTimeout(3000);
constexpr size_t kLongMessage = 4 << 20;

// A setting that must, or should, be the same on every node of a job.
struct Term {
  const char* name;
  std::string value;  // empty if unknown
  Health ifDifferent = Health::kFailure;
};
constexpr size_t kTerms = 12;

std::array<Term, kTerms> termsOf(const NodeFacts& node) {
  const Settings chosen = node.settings.value_or(Settings());
  const auto setting = [&](const auto& value) { return node.settings ? concat(value) : ""; };
  const Health underCollNet = chosen.hear || nccl::collNetEnabled() ? Health::kFailure : Health::kWarning;
  return {{{"the key's fingerprint", node.key ? hex(node.key->fingerprint()) : ""},
           {"HUSHRING_CIPHER", setting(cipherName(chosen.cipher))},
           {"HUSHRING_GUARD", setting(chosen.guard ? "on" : "off")},
           {"HUSHRING_NVLINK", setting(chosen.trustNvlink ? "trusted" : "off")},
           {"HUSHRING_ALLREDUCE", setting(chosen.hear ? "hear" : "gcm")},
           {"HUSHRING_VERIFY", chosen.hear ? setting(chosen.verify ? "on" : "off") : ""},
           {"HUSHRING_REKEY_BYTES", chosen.hear ? setting(chosen.rekeyBytes) : ""},
           {"the number of aggregators", chosen.hear ? setting(chosen.aggregators.size()) : ""},
           {"HUSHRING_ALGO", setting(nameOf(chosen.algorithm)), underCollNet},
           {"HUSHRING_COLLNET_LEADERS", setting(chosen.leaders ? concat(chosen.leaders) : "auto"), underCollNet},
           {"NCCL's release", node.ncclRelease ? concat(*node.ncclRelease) : "", Health::kWarning},
           {"Hushring's version", HUSHRING_VERSION, Health::kWarning}}};
}

// The settings that two doctors exchange. They are public, and sent in clear so that a difference that would stop a
// handshake can still be named.
struct Introduction {
  using Text = std::array<char, 32>;

  std::array<Text, kTerms> terms{};
  uint8_t healthy = 0;
};

// Whether a sealed connection is worth trying.
bool compareWithPeer(Report& report, const NodeFacts& node, tuning::PlainBootstrap& ranks) {
  const std::array<Term, kTerms> terms = termsOf(node);
  Introduction ours{.healthy = report.healthy()};
  for (size_t i = 0; i < kTerms; ++i) terms[i].value.copy(ours.terms[i].data(), ours.terms[i].size());
  const Introduction theirs = ranks.allGather(ours)[1 - ranks.rank()];
  if (!theirs.healthy) report.add(Health::kFailure, "the peer's own checks fail", "see the report there");
  for (size_t i = 0; i < kTerms; ++i) {
    const std::string other(theirs.terms[i].begin(), std::ranges::find(theirs.terms[i], '\0'));
    if (other.empty() || terms[i].value.empty() || other == terms[i].value) continue;
    report.add(terms[i].ifDifferent, concat(terms[i].name, " is ", terms[i].value, " here and ", other, " at the peer"),
               i == 0 ? "copy one key to every node" : "use the same on every node");
  }
  if (!ours.healthy) report.add(Health::kNote, "the link is not tested while a check fails");
  return report.healthy();
}

// Runs only the handshake, so that it takes no place in a team at the aggregator.
void tryAggregatorHandshake(const std::string& server, const JobKey& key, std::chrono::milliseconds timeout) {
  const auto socket = tuning::connectWithin(resolve(parseHostAndPort(server).value_or(HostAndPort())), timeout);
  aggregator::JoinRequest request{.members = 2, .timeout = timeout};
  fillRandom(request.team);
  NoiseHandshake noise = aggregator::handshake(Role::kInitiator, key);
  std::array<uint8_t, Preamble::kBytes + kHandshakeMessageBytes> opening{};
  Preamble{aggregator::kListener}.encode(opening);
  noise.write(request.encode(), Bytes(opening).subspan(Preamble::kBytes));
  tuning::writeFully(*socket, opening, timeout);

  std::array<uint8_t, 1 + kNoiseOverhead> reply{};
  tuning::readFully(*socket, Bytes(reply).first(1), timeout);
  if (static_cast<Verdict>(reply[0]) == Verdict::kBadHandshake) {
    throw Error(Error::kAuthentication, "its key is not that of HUSHRING_AGGREGATOR_KEY_FILE");
  }
  if (static_cast<Verdict>(reply[0]) == Verdict::kOtherVersion) {
    tuning::readFully(*socket, Bytes(reply).subspan(1, sizeof(VersionAnswer::Encoded) - 1), timeout);
    throw Error(Error::kUsage, VersionAnswer::explain(reply));
  }
  tuning::readFully(*socket, Bytes(reply).subspan(1), timeout);
  noise.read(ConstBytes(reply).subspan(1), {});
}

}  // namespace

void checkNetwork(Report& report, NodeFacts& node, const Settings& settings) {
  Transport transport = Transport::choose(settings, configuredInterfaces(), Transport::Machine::fromEnvironment());
  auto network = std::make_unique<Network>(settings, node.key.value_or(JobKey::generate()), std::move(transport),
                                           CoreLimits::ofThisProcess().usable());
  report.add(Health::kOk, "transport " + network->describeTransport());
  for (const Interface& nic : network->interfaces()) {
    const std::string what = concat(nic.name, " at ", nic.address.host());
    if (nic.name == "lo") {
      report.add(Health::kWarning, what + " reaches no other machine",
                 "set NCCL_SOCKET_IFNAME to an interface that does");
    } else {
      report.add(Health::kOk, concat(what, ", ", nic.megabits ? concat(nic.megabits, " Mbit/s") : "speed unknown",
                                     nic.numa.number < 0 ? "" : concat(", NUMA node ", nic.numa.number)));
    }
  }
  if (tryEveryNic(report, *network, nullptr)) report.add(Health::kOk, "a handshake with itself passes on every NIC");
  if (const size_t nics = network->interfaces().size(); nics > 1) {
    report.add(Health::kNote, concat("NCCL spreads a job over these ", nics, " NICs, so other nodes must reach each"),
               "try them from a second node, with --listen and --connect");
  }
  node.network = std::move(network);
}

void checkUcx(Report& report, const Settings& settings) {
  const bool wanted = settings.transport == TransportChoice::kUcx;
  if (!wanted && settings.transport != TransportChoice::kAuto) {
    return report.add(Health::kOk, "not wanted, by HUSHRING_TRANSPORT");
  }
  // `auto` never takes UCX, so there it is only shown to load, and is kept off the RDMA ports.
  const Transport::Machine machine = wanted ? Transport::Machine::fromEnvironment() : Transport::Machine{"/nowhere"};
  const std::string use =
      wanted ? concat("RDMA ports: ", rdmaPorts().size(), " up") : "only HUSHRING_TRANSPORT=ucx uses it";
  Settings demanding = settings;
  demanding.transport = TransportChoice::kUcx;
  try {
    const std::string found = Transport::choose(demanding, configuredInterfaces(), machine).reason;
    report.add(Health::kOk, concat(found.substr(0, found.find(" over ")), " works; ", use));
  } catch (const Error& error) {
    std::string_view cause = error.what();
    if (const size_t but = cause.find(", but "); but != std::string_view::npos) cause.remove_prefix(but + 6);
    report.add(wanted ? Health::kWarning : Health::kNote, concat(cause, "; ", use),
               wanted ? "install UCX, or unset HUSHRING_TRANSPORT to use verbs" : "");
  }
}

// A NIC that refuses the GPU's memory logs a warning, which becomes a finding.
void checkStaging(Report& report, NodeFacts& node) {
  if (!node.network) return;
  Network& network = *node.network;
  const DeviceStagingPlan plan = network.transport().planDeviceStaging(network.settings());
  if (plan.nics.empty()) return;
  for (const auto& [number, gpu] : node.gpus) {
    if (gpu->onDevice.memory.empty()) {
      report.add(
          Health::kNote,
          concat("GPU ", number, " stages in host memory, as it has no GPUDirect RDMA or no NIC on its PCIe switch"),
          "for a NIC that is further away, try HUSHRING_STAGING=gpu");
      continue;
    }
    std::string near;
    for (const Interface& nic : plan.nics) near += gpu->onDevice.suits(nic) ? ' ' + nic.name : "";
    Workspace& workspace = node.gpuWorkspaces.emplace_back(gpu->staging, network.threadPool(), &gpu->engine,
                                                           network.exposure(), StagingGrowth(), gpu->onDevice);
    if (tryEveryNic(report, network, nullptr, &workspace)) {
      report.add(Health::kOk,
                 concat("GPU ", number, " offers ", gpu->onDevice.memory.size() >> 20, " MiB of its memory to", near));
    }
  }
}

void checkReducers(Report& report, const NodeFacts& node, const Settings& settings) {
  if (!settings.hear) return;
  if (!settings.verify) {
    report.add(Health::kWarning, "the network can change an allreduce's result unnoticed", "unset HUSHRING_VERIFY");
  }
  if (!settings.innerCollNet.empty()) return report.add(Health::kOk, settings.innerCollNet + " reduces");
  if (settings.aggregators.empty()) return report.add(Health::kOk, "the ranks reduce the masked data");
  if (!node.key || !node.admissionKey) return;
  if (node.admissionKey->fingerprint() == node.key->fingerprint()) {
    return report.add(Health::kFailure, "HUSHRING_AGGREGATOR_KEY_FILE holds the job's key",
                      "make the aggregator a key of its own");
  }
  for (const std::string& server : settings.aggregators) {
    try {
      tryAggregatorHandshake(server, *node.admissionKey, std::min(settings.timeout, kAggregatorTimeout));
      report.add(Health::kOk, concat("the aggregator at ", server, " accepts the handshake"));
    } catch (const Error& error) {
      report.add(Health::kFailure, concat("the aggregator at ", server, ": ", error.what()),
                 "start `hushring aggregate` there, or correct HUSHRING_AGGREGATOR");
    }
  }
}

void checkPeer(Report& report, const NodeFacts& node, const DoctorOptions& options) {
  tuning::PlainBootstrap ranks =
      tuning::bootstrapWithPeer(kPurpose, options.listen, options.connect, node.settings.value_or(Settings()).timeout);
  if (!compareWithPeer(report, node, ranks) || !tryEveryNic(report, *node.network, &ranks)) return;
  const bool leads = ranks.rank() == 0;
  tuning::Duplex peer(*node.network, node.network->hostWorkspace(), ranks, leads ? 1 : 0);
  const double latency = tuning::timeMessage(peer, leads, 8, 20);
  const double rate = 8e-3 * kLongMessage / tuning::timeMessage(peer, leads, kLongMessage, 3);
  ranks.barrier();
  report.add(Health::kOk, concat("has the same key; sealed messages pass both ways on every NIC, and on ",
                                 node.network->interfaces()[0].name, " in about ", std::fixed, std::setprecision(0),
                                 latency, " us and at ", std::setprecision(2), rate, " Gbit/s"));
}

}  // namespace hushring::cli
