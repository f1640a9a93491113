// Which network interfaces to use, by the rules that NCCL has for its own sockets.
#pragma once

#include <string>
#include <vector>

#include "base/numa.h"
#include "net/transport/tcp/address.h"

namespace hushring {

// A network interface, an RDMA port, or another plugin's device.
struct Interface {
  std::string name;
  Address address;
  unsigned index = 0;
  unsigned megabits = 0;  // a second; 0 if unknown
  std::string pciPath;    // empty for a virtual interface
  uint64_t guid = 0;      // 0 if unknown
  int port = 0;
  NumaNode numa;
  Address netmask;
  float latency = 0;  // in microseconds, if another plugin tells it
};

// Drops the character if a list of NICs begins with it.
inline bool consume(std::string_view& list, char first) {
  if (!list.starts_with(first)) return false;
  list.remove_prefix(1);
  return true;
}

// An entry for each address of each interface that is up, in the kernel's order. The first leaves out what sysfs says.
std::vector<Interface> systemAddresses();
std::vector<Interface> systemInterfaces();

// The first address of each interface that matches. The last three are NCCL_SOCKET_IFNAME, NCCL_SOCKET_FAMILY and
// NCCL_COMM_ID, and docs/guide/networks.md has their rules. Throws if nothing is left.
std::vector<Interface> chooseInterfaces(const std::vector<Interface>& all, std::string_view names,
                                        std::string_view family, std::string_view commId = {});

// The same for this machine, by the environment and nccl.conf.
std::vector<Interface> configuredInterfaces();
// Whether NCCL_SOCKET_IFNAME is set.
bool interfacesAreNamed();

// The interface and address from which the kernel would reach `peer`. Nothing if there is no route, or if NCCL's
// variables rule that interface out.
std::optional<Interface> interfaceToward(const Address& peer);

}  // namespace hushring
