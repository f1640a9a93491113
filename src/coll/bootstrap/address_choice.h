// Chooses the address that each rank publishes. A rank on another machine than rank 0's takes the address from which it
// reached rank 0. Rank 0 and the ranks on its machine learn nothing that way, so they take the address from which their
// machine reaches one of those remote ranks.
#pragma once

#include "coll/group/local_member.h"

namespace hushring {

// For a rank that has reached rank 0 at `root`. If that is this machine, its row becomes provisional.
void chooseAddressTowardRoot(LocalMember& local, const Address& root);
// For rank 0, once it has every row.
void chooseRootAddress(LocalMember& local, MemberTable& table);
void useInterfaceTowardMember(LocalMember& local, uint32_t rank, const Member& member);

// Puts rank 0's final row in the table, and gives its address to the provisional rows.
void settleRows(MemberTable& table, const Member& zero);
// Moves a provisional local member to the address that the table has for it, if that is one of this machine's.
void adoptSettledRow(LocalMember& local, const Member::Encoded& settled);

// Every address at which a member with Choice::kAny listens, the likeliest to be reachable first.
std::vector<Address> offeredAddresses(const LocalMember& local);

}  // namespace hushring
