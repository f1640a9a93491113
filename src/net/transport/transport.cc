#include "net/transport/transport.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "net/transport/discovery.h"
#include "net/transport/inner/inner_fabric.h"
#include "net/transport/locked_memory.h"
#include "net/transport/nccl_configuration.h"
#include "net/transport/ucx/ucx_fabric.h"
#include "net/transport/verbs/verbs_fabric.h"

namespace hushring {
namespace {

// What each NIC that is used locks besides the pool: the queues of a few hundred connections, or UCX's own buffers.
constexpr uint64_t kLockedByVerbs = 16 << 20, kLockedByUcx = 64 << 20;

// With less, a connection's quota would be under a few full records.
constexpr uint64_t kLeastDeviceStagingBytes = 16 << 20;

bool permitsRdma(std::string_view ucxTransports) {
  const auto items = split(ucxTransports.substr(ucxTransports.starts_with('^')), ',');
  if (ucxTransports.starts_with('^')) return std::ranges::count(items, "ib") == 0;
  return items.empty() || std::ranges::any_of(items, [](std::string_view item) {
           return item == "all" || item == "ib" || item.starts_with("rc") || item.starts_with("dc") ||
                  item.starts_with("ud");
         });
}

// Like NCCL's own InfiniBand transport, a fabric makes all of its connections on the first interface.
std::vector<Interface> reachedThrough(const Interface& first, std::vector<Interface> nics) {
  for (Interface& nic : nics) {
    nic.address = first.address;
    nic.index = first.index;
  }
  return nics;
}

// The interfaces for UCX over TCP, which is used only with HUSHRING_TRANSPORT=ucx.
std::vector<Interface> ucxInterfaces(std::vector<Interface> chosen, const Transport::Machine& machine) {
  const auto unlisted = [&](const Interface& each) { return !matchesUcxList(each, machine.ucxDevices); };
  const Interface first = chosen.at(0);
  std::erase_if(chosen, unlisted);
  if (!chosen.empty()) return chosen;
  for (const Interface& each : machine.interfaces) {
    if (!unlisted(each) && std::ranges::count(chosen, each.name, &Interface::name) == 0) chosen.push_back(each);
  }
  if (chosen.empty()) {
    throw Error(Error::kUsage, "no RDMA port or interface that is up matches UCX_NET_DEVICES=\"",
                printable(machine.ucxDevices), "\" and NCCL_IB_HCA=\"", printable(machine.hcaList), '"');
  }
  return reachedThrough(first, std::move(chosen));
}

// A job that is kept on loopback is not meant to leave the machine.
bool staysOnLoopback(const std::vector<Interface>& interfaces) { return interfaces[0].name == "lo"; }

void requireLockable(const Transport::Machine& machine, uint64_t bytes) {
  if (bytes <= machine.lockableBytes) return;
  throw Error(Error::kUsage, "only ", machine.lockableBytes, " bytes may be locked, and RDMA may need ", bytes, "; ",
              kHowToLockMore);
}

Transport overVerbs(Transports accepted, const Settings& settings, const Interface& first,
                    const Transport::Machine& machine) {
  verbs::Opened opened = verbs::openFabric(settings.transportLibrary, machine.hcaList,
                                           verbs::Options::fromEnvironment(settings.timeout), machine.root);
  return {accepted, std::move(opened.fabric), reachedThrough(first, std::move(opened.nics)),
          std::move(opened.description)};
}

Transport overUcx(const Settings& settings, std::vector<Interface> interfaces, Transport::Machine machine) {
  std::vector<Interface> nics = chosenRdmaPorts(machine);
  // Recipes for clouds set these two to keep MPI off the fabric, and do not mean NCCL's traffic.
  const Transport::Machine unrestricted{machine.root, machine.hcaList};
  const bool excluded =
      nics.empty() && !staysOnLoopback(interfaces) && !(machine.ucxDevices + machine.ucxTransports).empty();
  if (excluded) nics = chosenRdmaPorts(unrestricted);
  if (excluded && !nics.empty()) {
    logWarning("ignoring UCX_TLS=\"", printable(machine.ucxTransports), "\" and UCX_NET_DEVICES=\"",
               printable(machine.ucxDevices), "\", which would leave HUSHRING_TRANSPORT=ucx no RDMA port");
    if (!permitsRdma(machine.ucxTransports)) machine.ucxTransports.clear();
  }
  const bool rdma = !nics.empty();
  // UCX does not report that it cannot lock its buffers, but tries for ever.
  if (rdma) requireLockable(machine, settings.poolBytes + kLockedByUcx);
  nics = rdma ? reachedThrough(interfaces[0], std::move(nics)) : ucxInterfaces(std::move(interfaces), machine);
  ucx::Opened opened = ucx::openFabric(settings.transportLibrary, nics, rdma, machine.ucxTransports, settings.timeout);
  if (!rdma && hasRdmaPorts(machine.root)) {
    logWarning(
        "using UCX over TCP although this machine has RDMA ports: none is active, open to this process, and "
        "allowed by NCCL_IB_HCA, UCX_TLS and UCX_NET_DEVICES");
  }
  return {kUcx, std::move(opened.fabric), std::move(nics),
          concat("UCX ", opened.version, rdma ? "" : " over TCP, as there is no RDMA port to use")};
}

Transport overPlugin(const Settings& settings, const Interface& first) {
  inner::Opened opened = inner::openFabric(settings.transportLibrary);
  return {kInnerPlugin, std::move(opened.fabric), reachedThrough(first, std::move(opened.nics)),
          std::move(opened.description)};
}

Transport overTcpBesideRdma(std::vector<Interface> interfaces, std::string reason) {
  logWarning("using TCP although this machine has RDMA ports: ", reason);
  return {.nics = std::move(interfaces), .reason = std::move(reason)};
}

Transport automatic(const Settings& settings, std::vector<Interface> interfaces, const Transport::Machine& machine) {
  if (staysOnLoopback(interfaces)) return {.nics = std::move(interfaces)};
  if (!hasRdmaPorts(machine.root)) return {.nics = std::move(interfaces), .reason = "there is no RDMA port to use"};
  try {
    if (machine.socketsWanted) throw Error(Error::kUsage, "NCCL_IB_DISABLE=1 or NCCL_NET=Socket asks for sockets");
    Transport transport = overVerbs(kVerbsOrTcp, settings, interfaces[0], machine);
    // A connection registers the pool after it has chosen its transport, so this must hold for any choice of NICs.
    requireLockable(machine, transport.nics.size() * (settings.poolBytes + kLockedByVerbs));
    return transport;
  } catch (const Error& error) {
    return overTcpBesideRdma(std::move(interfaces), error.what());
  }
}

}  // namespace

std::string_view transportName(Transports set) {
  if (set & kVerbs) return "verbs";
  return set & kInnerPlugin ? "plugin" : set & kUcx ? "ucx" : set & kTcp ? "tcp" : "an unknown transport";
}

Transport::Machine Transport::Machine::fromEnvironment() {
  return {"",
          ncclSetting("NCCL_IB_HCA"),
          std::string(environmentValue("UCX_NET_DEVICES")),
          std::string(environmentValue("UCX_TLS")),
          systemInterfaces(),
          hushring::socketsWanted(),
          hushring::lockableBytes()};
}

std::vector<Interface> chosenRdmaPorts(const Transport::Machine& machine) {
  if (!permitsRdma(machine.ucxTransports)) return {};
  std::vector<Interface> ports = rdmaPorts(machine.root);
  if (std::erase_if(ports, [&](const Interface& port) { return !matchesHcaList(port, machine.hcaList); }) > 0 &&
      ports.empty()) {
    logWarning("NCCL_IB_HCA=\"", printable(machine.hcaList), "\" leaves none of this machine's RDMA ports");
  }
  std::erase_if(ports, [&](const Interface& port) { return !matchesUcxList(port, machine.ucxDevices); });
  return ports;
}

DeviceStagingPlan Transport::planDeviceStaging(const Settings& settings) const {
  if (!fabric || settings.staging == StagingChoice::kHost) return {};
  // A virtual machine shows no PCIe switches, and has a topology file by which NCCL pairs GPUs with NICs.
  DeviceStagingPlan plan{
      .slots = std::max(settings.poolBytes / 2, kLeastDeviceStagingBytes) / kStagingSlotBytes,
      .anyDistance = settings.staging == StagingChoice::kGpu || !ncclSetting("NCCL_TOPO_FILE").empty(),
      .alwaysFlush = ncclNumber("NCCL_NET_FORCE_FLUSH").value_or(0) != 0};
  for (size_t nic = 0; nic < nics.size(); ++nic) {
    if (fabric->takesDeviceMemory(nic)) plan.nics.push_back(nics[nic]);
  }
  return plan;
}

Transport Transport::choose(const Settings& settings, std::vector<Interface> interfaces, const Machine& machine) {
  using enum TransportChoice;
  if (interfaces.empty()) return {};
  if (settings.transport == kAuto) return automatic(settings, std::move(interfaces), machine);
  if (settings.transport == kTcp) {
    if (staysOnLoopback(interfaces) || rdmaPorts(machine.root).empty()) return {.nics = std::move(interfaces)};
    return overTcpBesideRdma(std::move(interfaces), concat(settings.transportVariable, " is tcp"));
  }
  try {
    if (settings.transport == kVerbs) return overVerbs(Transports::kVerbs, settings, interfaces[0], machine);
    if (settings.transport == kPlugin) return overPlugin(settings, interfaces[0]);
    return overUcx(settings, std::move(interfaces), machine);
  } catch (const Error& error) {
    const char* const wanted = settings.transport == kVerbs ? "verbs" : settings.transport == kUcx ? "UCX" : "a plugin";
    throw Error(error.kind(), settings.transportVariable, " asks for ", wanted, ", but ", error.what());
  }
}

}  // namespace hushring
