#include "net/tcp/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/settings.h"
#include "net/discovery.h"

namespace hushring {
namespace {

constexpr size_t kMaxInterfaces = 16;  // as for NCCL's own sockets

bool matches(std::string_view name, std::string_view list) {
  const bool exclude = consume(list, '^'), whole = consume(list, '=');
  const auto listed = [&](std::string_view item) {
    item = item.substr(0, item.find(':'));  // NCCL allows a port there, and ignores it
    return whole ? name == item : name.starts_with(item);
  };
  return std::ranges::any_of(split(list, ','), listed) != exclude;
}

int preference(const Address& address) { return address.linkLocal() ? 0 : address.ipv6 ? 1 : 2; }

std::vector<Interface> select(const std::vector<Interface>& all, std::string_view list, std::optional<bool> ipv6) {
  std::vector<Interface> chosen;
  for (const Interface& candidate : all) {
    if (!matches(candidate.name, list) || candidate.address.ipv6 != ipv6.value_or(candidate.address.ipv6)) continue;
    const auto same = std::ranges::find(chosen, candidate.name, &Interface::name);
    if (same != chosen.end()) {
      if (preference(candidate.address) > preference(same->address)) *same = candidate;
    } else if (chosen.size() < kMaxInterfaces) {
      chosen.push_back(candidate);
    }
  }
  return chosen;
}

}  // namespace

std::vector<Interface> systemInterfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw Error(Error::kSystem, "cannot list the network interfaces: ", describeErrno());
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);

  std::vector<Interface> all;
  for (const ifaddrs* entry = list; entry; entry = entry->ifa_next) {
    const auto address = entry->ifa_addr ? Address::from(*entry->ifa_addr) : std::nullopt;
    if (!address || !(entry->ifa_flags & IFF_RUNNING)) continue;
    all.push_back({entry->ifa_name, *address, if_nametoindex(entry->ifa_name)});
    describeInterface(all.back());
  }
  return all;
}

std::vector<Interface> chooseInterfaces(const std::vector<Interface>& all, std::string_view names,
                                        std::string_view family) {
  std::optional<bool> ipv6;
  if (const std::string lower = lowercase(family); lower == "af_inet" || lower == "af_inet6") {
    ipv6 = lower == "af_inet6";
  } else if (!family.empty()) {
    throw Error(Error::kUsage, "NCCL_SOCKET_FAMILY is \"", printable(family), "\", but must be AF_INET or AF_INET6");
  }

  // With no list: InfiniBand, then any real interface, then the virtual ones.
  const std::vector<std::string_view> defaults = {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"};
  for (const std::string_view list : names.empty() ? defaults : std::vector{names}) {
    std::vector<Interface> chosen = select(all, list, ipv6);
    // An interface with only a link-local address, such as a container's veth, is a last resort.
    const auto linkLocal = [](const Interface& interface) { return interface.address.linkLocal(); };
    if (!std::ranges::all_of(chosen, linkLocal)) std::erase_if(chosen, linkLocal);
    if (!chosen.empty()) return chosen;
  }
  std::string present;
  for (const Interface& interface : all) present += concat(' ', interface.name, '(', interface.address.host(), ')');
  throw Error(Error::kUsage, "no network interface matches NCCL_SOCKET_IFNAME=\"", printable(names),
              "\" and NCCL_SOCKET_FAMILY=\"", family, "\"; those that are up:", present.empty() ? " none" : present);
}

std::vector<Interface> configuredInterfaces() {
  return chooseInterfaces(systemInterfaces(), environmentValue("NCCL_SOCKET_IFNAME"),
                          environmentValue("NCCL_SOCKET_FAMILY"));
}

}  // namespace hushring
