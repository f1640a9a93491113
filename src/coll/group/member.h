// A rank's row in the member table. Rows are public and untrusted until every connection has bound the table's hash.
#pragma once

#include "coll/group/shared_segment.h"
#include "net/connection/wire.h"

namespace hushring {

// The settings of HEAR that a group must agree on. All are zero without it.
struct HearSettings {
  bool on = false, verify = false, innerCollNet = false;
  uint8_t aggregators = 0;
  uint64_t rekeyBytes = 0;

  unsigned reducers() const { return aggregators + innerCollNet; }
};

struct Member {
  using Encoded = std::array<uint8_t, 128>;  // the size of a CollNet handle

  // These must be the same in every row.
  uint32_t ranks = 0;
  Cipher cipher{};
  Algorithm algorithm{};
  Fingerprint key{};  // of the job key, or of the list of the parties' public keys

  Address address;
  ListenerPrefix listeners{};
  std::array<uint8_t, 16> host{};
  SharedSegment::Locator segment;
  HearSettings hear;  // the same in every row
  // The rank listens on every address, and leaves it to rank 0 to say which of their machine's the others can reach.
  // Never set in a finished table.
  bool provisional = false;

  Encoded encode() const;
  // Throws for a row that is foreign, garbled, or of another protocol version.
  static Member decode(const Encoded& bytes);
};

using MemberTable = std::vector<Member::Encoded>;

// Throws, naming both ranks and both values, unless the two agree on all that they must.
void requireAgreement(const Member& first, uint32_t firstRank, const Member& second, uint32_t secondRank);

}  // namespace hushring
