#include "net/transport/tcp/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "net/transport/discovery.h"
#include "net/transport/nccl_configuration.h"
#include "net/transport/tcp/routing.h"

namespace hushring {
namespace {

constexpr size_t kMaxInterfaces = 16;  // NCCL's limit, on those that it uses and on the items of a list

// NCCL treats a one-character value as unset.
bool isSet(std::string_view value) { return value.size() > 1; }

// Nothing is trimmed, and a list without items names every interface.
bool matches(std::string_view name, std::string_view list) {
  const bool exclude = consume(list, '^'), whole = consume(list, '=');
  size_t items = 0;
  while (!list.empty() && items < kMaxInterfaces) {
    const std::string_view item = list.substr(0, list.find_first_of(",:"));  // a port may follow, which is ignored
    list.remove_prefix(std::min(list.find(','), list.size() - 1) + 1);
    if (item.empty()) continue;
    if (whole ? name == item : name.starts_with(item)) return !exclude;
    ++items;
  }
  return (items == 0) != exclude;
}

// As in NCCL, any value but AF_INET and AF_INET6 allows both families.
bool inFamily(const Address& address, std::string_view family) {
  return family != (address.ipv6 ? "AF_INET" : "AF_INET6");
}

std::vector<Interface> select(const std::vector<Interface>& all, std::string_view list, std::string_view family) {
  std::vector<Interface> chosen;
  for (const Interface& each : all) {
    if (chosen.size() < kMaxInterfaces && matches(each.name, list) && inFamily(each.address, family) &&
        std::ranges::count(chosen, each.name, &Interface::name) == 0) {
      chosen.push_back(each);
    }
  }
  return chosen;
}

bool inSubnet(const Address& address, const Interface& interface) {
  for (size_t i = 0; i < address.ip.size(); ++i) {
    if ((address.ip[i] ^ interface.address.ip[i]) & interface.netmask.ip[i]) return false;
  }
  return address.ipv6 == interface.address.ipv6 && address.scope == interface.address.scope;
}

// HOST[:PORT] or [IPV6][:PORT]. Only the host's first address counts, whatever its family.
std::vector<Interface> onSubnetOf(std::string_view commId, const std::vector<Interface>& all) {
  if (!isSet(commId)) return {};
  const bool bracketed = consume(commId, '[');
  const Resolution found = lookUp({std::string(commId.substr(0, commId.find_first_of(bracketed ? "]" : ":,"))), 0});
  for (const Interface& each : all) {
    if (!found.addresses.empty() && inSubnet(found.addresses[0], each)) return {each};
  }
  return {};
}

}  // namespace

std::vector<Interface> systemAddresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw Error(Error::kSystem, "cannot list the network interfaces: ", describeErrno());
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);

  std::vector<Interface> all;
  for (const ifaddrs* entry = list; entry; entry = entry->ifa_next) {
    const auto address = entry->ifa_addr ? Address::from(*entry->ifa_addr) : std::nullopt;
    if (!address || !(entry->ifa_flags & IFF_RUNNING)) continue;
    all.push_back({entry->ifa_name, *address, if_nametoindex(entry->ifa_name)});
    if (entry->ifa_netmask) all.back().netmask = Address::from(*entry->ifa_netmask).value_or(Address());
  }
  return all;
}

std::vector<Interface> systemInterfaces() {
  std::vector<Interface> all = systemAddresses();
  for (Interface& each : all) describeInterface(each);
  return all;
}

std::vector<Interface> chooseInterfaces(const std::vector<Interface>& all, std::string_view names,
                                        std::string_view family, std::string_view commId) {
  std::vector<Interface> usable = all;
  std::erase_if(usable, [](const Interface& each) { return each.address.ipv6 && each.address.loopback(); });
  std::vector<Interface> chosen = select(usable, isSet(names) ? names : "ib", family);
  if (!isSet(names)) {
    if (chosen.empty()) chosen = onSubnetOf(commId, all);
    for (const std::string_view list : {"^docker,lo,virbr", "docker", "lo", "virbr"}) {
      if (chosen.empty()) chosen = select(usable, list, family);
    }
  }
  // NCCL passes over ::1 even where it then has nothing, and fails.
  if (chosen.empty()) chosen = select(all, isSet(names) ? names : "lo", family);
  if (!chosen.empty()) return chosen;

  std::string present;
  for (const Interface& interface : all) present += concat(' ', interface.name, '(', interface.address.host(), ')');
  throw Error(Error::kUsage, "no network interface matches NCCL_SOCKET_IFNAME=\"", printable(names),
              "\" and NCCL_SOCKET_FAMILY=\"", printable(family),
              "\"; those that are up:", present.empty() ? " none" : present);
}

std::vector<Interface> configuredInterfaces() {
  return chooseInterfaces(systemInterfaces(), ncclSetting("NCCL_SOCKET_IFNAME"), ncclSetting("NCCL_SOCKET_FAMILY"),
                          ncclSetting("NCCL_COMM_ID"));
}

bool interfacesAreNamed() { return isSet(ncclSetting("NCCL_SOCKET_IFNAME")); }

std::optional<Interface> interfaceToward(const Address& peer) {
  const std::optional<Address> source = sourceToward(peer);
  const std::vector<Interface> all = systemInterfaces();
  const auto way = std::ranges::find(all, source, &Interface::address);
  if (way == all.end()) return std::nullopt;
  const std::string names = ncclSetting("NCCL_SOCKET_IFNAME"), family = ncclSetting("NCCL_SOCKET_FAMILY");
  if (!isSet(names) && inFamily(way->address, family)) return *way;
  for (const Interface& each : select(all, isSet(names) ? names : way->name, family)) {
    if (each.name == way->name) return each;
  }
  return std::nullopt;
}

}  // namespace hushring
