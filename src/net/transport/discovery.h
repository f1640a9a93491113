// What sysfs says of the machine's NICs, and which of them to use. `root` prefixes /sys and /dev.
#pragma once

#include "net/transport/tcp/interfaces.h"

namespace hushring {

// Fills in the speed, PCI path, guid and NUMA node of a network interface.
void describeInterface(Interface& interface, const std::string& root = "");

// Whether the name is like "0000:3b:00.1".
bool isPciAddress(std::string_view name);

// A port of the RDMA device that has this folder in sysfs. It is named as in "mlx5_0:1".
Interface describeRdmaPort(const std::string& folder, std::string_view device, int port, const std::string& root = "");
// Whether the machine has an InfiniBand or RoCE port at all, even one that is down or closed to this process.
bool hasRdmaPorts(const std::string& root = "");
// The InfiniBand and RoCE ports that are up and that this process can open, in the order of their PCI addresses. They
// have no IP address.
std::vector<Interface> rdmaPorts(const std::string& root = "");

// By the rules of NCCL_IB_HCA: a comma list of PREFIX[:PORT], after ^ to exclude them and = for whole names.
bool matchesHcaList(const Interface& port, std::string_view list);
// By the rules of UCX_NET_DEVICES: "all", or a comma list of names, after ^ to exclude them.
bool matchesUcxList(const Interface& nic, std::string_view list);

// The NICs that one connection should stripe over. Records go round them in turn, so a slow one would hold up the rest.
// Virtual interfaces often lead nowhere, so they count only if the user `named` them.
std::vector<size_t> railsAmong(const std::vector<Interface>& nics, bool named);
// The same over TCP, where connections begin on `primary`. It counts even if it is virtual, and comes first if it is a
// rail. Otherwise there are at least two entries, since a connection with one rail has no routes.
std::vector<Interface> railsBeside(const Interface& primary, const std::vector<Interface>& nics, bool named);

}  // namespace hushring
