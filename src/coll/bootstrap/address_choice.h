// Which address each rank publishes. A rank on another machine takes the one from which it reached rank 0. Rank 0 and
// the ranks on its machine cannot tell theirs that way, so they take the one from which that machine reaches such a
// rank.
#pragma once

#include "coll/group/local_member.h"

namespace hushring {

// For a rank that has reached rank 0 at `root`. If that is this machine, its row becomes provisional.
void chooseAddressTowardRoot(LocalMember& local, const Address& root);
// For rank 0, once it has every row.
void chooseRootAddress(LocalMember& local, MemberTable& table);
void useInterfaceTowardMember(LocalMember& local, const Member& member);

// Puts rank 0's final row in the table, and gives its address to the provisional rows.
void settleRows(MemberTable& table, const Member& zero);
// Moves a provisional local member to the address that the table has for it, if that is one of this machine's.
void adoptSettledRow(LocalMember& local, const Member::Encoded& settled);

// All at which a local member that may take any interface listens, the likeliest first.
std::vector<Address> offeredAddresses(const LocalMember& local);

}  // namespace hushring
