// What a rank knows and holds before it has heard of the others.
#pragma once

#include "coll/group/member.h"
#include "net/connection/listener_family.h"
#include "net/network.h"

namespace hushring {

inline constexpr uint32_t kMaxRanks = 1 << 16;

// All of it comes from the caller, and none from the rendezvous.
struct Identity {
  Binding::Purpose purpose = Binding::Purpose::kGroup;
  std::string name;
  uint64_t creation = 0;
  uint32_t rank = 0, ranks = 0;
  JobKey key;
  // A key for each rank. With them `key` is this party's own, and no two ranks count as one node.
  std::vector<PublicKey> parties;
  // These ranks are dialled here, whatever their rows say, and only one TCP port is taken to lead to each.
  std::map<uint32_t, HostAndPort> addresses;

  // For the connection from one rank to another. `table` is the member table's hash, or zeros before there is one.
  Binding binding(Binding::Purpose use, const Digest& table, uint32_t from, uint32_t to, uint16_t lane) const;
};

// An open port and a shared segment, and the row that tells others of them.
class LocalMember {
 public:
  // Which interfaces the rank may move to, until its row is in a table.
  enum class Choice { kNone, kAmongNamed, kAny };

  // An empty `hostId` makes the rank a node of its own. Under CollNet the identity's rank and size come later.
  // With `fixedPort` the rank listens there and nowhere else, so it has no interface to choose.
  LocalMember(Network& network, size_t interface, const Identity& identity, std::string_view hostId,
              Algorithm algorithm, Choice choice = Choice::kNone, const std::optional<Address>& fixedPort = {});
  LocalMember(LocalMember&&) = default;
  ~LocalMember();

  // Moves to the interface that routes to `peer`, if `choice` allows. A loopback peer is ignored, since it says nothing
  // of how other nodes reach this one.
  void useInterfaceToward(const Address& peer);
  void moveTo(const Interface& primary);

  // Where to dial the rank whose row this is. If the identity gives it a host name, the first call blocks until the
  // rank answers at one of that name's addresses.
  Address addressOf(uint32_t rank, const Member& member);
  // Makes those first calls for all ranks.
  void findAddresses(const MemberTable& table);
  bool hasGivenAddress(uint32_t rank) const { return given_.contains(rank); }

  Network& network;
  const Choice choice;
  size_t interface;
  std::shared_ptr<Acceptor> acceptor;
  SharedSegment segment;
  Member row;

 private:
  void openPort();

  const uint32_t rank_;
  const std::optional<Address> fixedPort_;
  std::map<uint32_t, HostAndPort> given_;
  std::map<uint32_t, Address> found_;
};

// HUSHRING_HOSTID, else NCCL_HOSTID, else the host name and boot id.
std::string defaultHostId(const Settings& settings);

}  // namespace hushring
