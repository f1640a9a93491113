// A rank's row in the member table. Rows are public and untrusted until every connection has bound the table's hash.
#pragma once

#include "coll/group/shared_segment.h"
#include "net/wire.h"

namespace hushring {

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

  Encoded encode() const;
  // Throws for a row that is foreign, garbled, or of another protocol version.
  static Member decode(const Encoded& bytes);
};

using MemberTable = std::vector<Member::Encoded>;

// Throws, naming both ranks and both values, unless the two agree on all that they must.
void requireAgreement(const Member& first, uint32_t firstRank, const Member& second, uint32_t secondRank);

}  // namespace hushring
