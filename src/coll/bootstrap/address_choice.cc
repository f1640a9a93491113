#include "coll/bootstrap/address_choice.h"

#include <algorithm>

#include "net/transport/tcp/routing.h"

namespace hushring {
namespace {

// Only a default route leads to these. Nothing is sent to them.
constexpr Address kDocumentationAddresses[] = {{true, {0x20, 0x01, 0x0d, 0xb8}}, {false, {203, 0, 113, 1}}};

bool onOneLinkOnly(const Address& address) {
  return address.linkLocal() || (!address.ipv6 && address.ip[0] == 169 && address.ip[1] == 254);
}

}  // namespace

void chooseAddressTowardRoot(LocalMember& local, const Address& root) {
  if (local.choice == LocalMember::Choice::kNone) return;
  const bool own = isOwnAddress(root);
  // A tunnel or a load balancer makes rank 0 look local from anywhere, and then the default route is the best guess.
  for (const Address& anywhere : kDocumentationAddresses) {
    if (own) local.useInterfaceToward(anywhere);
  }
  local.useInterfaceToward(root);
  local.row.provisional = own && local.choice == LocalMember::Choice::kAny && !local.hasGivenAddress(0);
}

void chooseRootAddress(LocalMember& local, MemberTable& table) {
  local.row.provisional = false;
  bool chosen = local.choice == LocalMember::Choice::kNone;
  for (uint32_t rank = 1; rank < table.size(); ++rank) {
    Member member = Member::decode(table[rank]);
    if ((chosen && !member.provisional) || isOwnAddress(local.addressOf(rank, member))) continue;
    // Through a tunnel, a rank on another machine finds rank 0 on loopback too. It keeps its address.
    if (std::exchange(member.provisional, false)) table[rank] = member.encode();
    if (!std::exchange(chosen, true)) useInterfaceTowardMember(local, rank, member);
  }
}

// A row does not say which link a link-local address is on.
void useInterfaceTowardMember(LocalMember& local, uint32_t rank, const Member& member) {
  const std::vector<Address> places = onEachLink(local.addressOf(rank, member));
  local.useInterfaceToward(
      places.size() == 1 ? places[0]
                         : findListener(places, listenerId(member.listeners, {}), local.network.settings().timeout));
}

void settleRows(MemberTable& table, const Member& zero) {
  table[0] = zero.encode();
  for (Member::Encoded& row : std::span(table).subspan(1)) {
    Member member = Member::decode(row);
    if (!std::exchange(member.provisional, false)) continue;
    member.address = zero.address.withPort(member.address.port);
    row = member.encode();
  }
}

void adoptSettledRow(LocalMember& local, const Member::Encoded& settled) {
  if (!std::exchange(local.row.provisional, false)) return;
  const Address address = Member::decode(settled).address;
  for (const Interface& each : systemInterfaces()) {
    if (each.address.sameHost(address)) return local.moveTo(each);
  }
}

std::vector<Address> offeredAddresses(const LocalMember& local) {
  const Address own = local.row.address;
  std::vector<Interface> all = systemInterfaces();
  std::ranges::stable_sort(all, {}, [&](const Interface& each) {
    return std::tuple(each.address.loopback(), onOneLinkOnly(each.address), !each.address.sameHost(own),
                      each.pciPath.empty());
  });
  std::vector<Address> addresses;
  addresses.reserve(all.size());
  for (const Interface& each : all) addresses.push_back(each.address.withPort(own.port));
  return addresses;
}

}  // namespace hushring
