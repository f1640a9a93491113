#include "net/transport/transport.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "net/transport/discovery.h"
#include "net/transport/inner/inner_fabric.h"
#include "net/transport/nccl_configuration.h"
#include "net/transport/ucx/ucx_fabric.h"

namespace hushring {
namespace {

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

Transport overUcx(Transports accepted, const Settings& settings, std::vector<Interface> nics, bool rdma,
                  const Transport::Machine& machine) {
  ucx::Opened opened = ucx::openFabric(settings.transportLibrary, nics, rdma, machine.ucxTransports);
  return {accepted, std::move(opened.fabric), std::move(nics),
          concat("UCX ", opened.version, rdma ? "" : " over TCP, as there is no RDMA port to use")};
}

Transport automatic(const Settings& settings, std::vector<Interface> interfaces, const Transport::Machine& machine) {
  // A job that is kept on loopback is not meant to leave the machine.
  if (interfaces[0].name == "lo") return {.nics = std::move(interfaces)};
  std::vector<Interface> ports = chosenRdmaPorts(machine);
  if (ports.empty()) return {.nics = std::move(interfaces), .reason = "there is no RDMA port to use"};
  try {
    return overUcx(kUcxOrTcp, settings, reachedThrough(interfaces[0], std::move(ports)), true, machine);
  } catch (const Error& error) {
    logWarning("using TCP although this machine has RDMA ports: ", error.what());
    return {.nics = std::move(interfaces), .reason = "UCX failed"};
  }
}

}  // namespace

std::string_view transportName(Transports set) {
  return set & kInnerPlugin ? "plugin" : set & kUcx ? "ucx" : set & kTcp ? "tcp" : "an unknown transport";
}

Transport::Machine Transport::Machine::fromEnvironment() {
  return {"", ncclSetting("NCCL_IB_HCA"), std::string(environmentValue("UCX_NET_DEVICES")),
          std::string(environmentValue("UCX_TLS")), systemInterfaces()};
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

Transport Transport::choose(const Settings& settings, std::vector<Interface> interfaces, const Machine& machine) {
  if (interfaces.empty() || settings.transport == TransportChoice::kTcp) return {.nics = std::move(interfaces)};
  if (settings.transport == TransportChoice::kAuto) return automatic(settings, std::move(interfaces), machine);
  const bool inner = settings.transport == TransportChoice::kPlugin;
  try {
    if (inner) {
      inner::Opened opened = inner::openFabric(settings.transportLibrary);
      return {kInnerPlugin, std::move(opened.fabric), reachedThrough(interfaces[0], std::move(opened.nics)),
              std::move(opened.description)};
    }
    std::vector<Interface> ports = chosenRdmaPorts(machine);
    if (ports.empty()) return overUcx(kUcx, settings, ucxInterfaces(std::move(interfaces), machine), false, machine);
    return overUcx(kUcx, settings, reachedThrough(interfaces[0], std::move(ports)), true, machine);
  } catch (const Error& error) {
    throw Error(error.kind(), "HUSHRING_TRANSPORT asks for ", inner ? "a plugin" : "UCX", ", but ", error.what());
  }
}

}  // namespace hushring
