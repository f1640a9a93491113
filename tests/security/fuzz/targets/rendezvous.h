// Forming a group: rows from a store, from rank 0 or from its guests, then the member table, and the tree's messages.
#pragma once

#include <deque>
#include <list>

#include "coll/bootstrap/rendezvous.h"
#include "coll/run/tree.h"
#include "security/fuzz/peer.h"
#include "security/fuzz/targets/handle.h"
#include "tune/plain_bootstrap.h"

namespace hushring::fuzz::rendezvous {

enum Way { kInStore, kByAddress, kOfTools, kWays };

// All ranks but the library's. They hold their keys, and send what the input says.
class Others final : public Store {
 public:
  Others(Input& input, const Identity& identity, const LocalMember& local)
      : input_(input), identity_(identity), network_(local.network), own_(local.row) {
    for (uint32_t rank = 0; rank < identity.ranks; ++rank) {
      Member member = own_;
      if (rank != identity.rank) member.listeners.fill(rank);
      Identity& theirs = identities_.emplace_back(identity);
      theirs.rank = rank;
      if (!identity.parties.empty()) theirs.key = keyOf(rank);
      if (rank != identity.rank) listen(rank, local.acceptor, member.listeners);

      if (input.flag()) member.host.fill(rank);
      Member::Encoded& row = rows.emplace_back(member.encode());
      input.bend(row);
      if (!input.flag()) handle::mendChecksum(row);
      constexpr size_t kProcessField = 94;  // no other process is to be looked at
      Writer(Bytes(row).subspan(kProcessField)).number(own_.segment.process);
    }
  }

  void set(const std::string&, ConstBytes) override {}
  bool get(const std::string& key, Bytes value, Milliseconds) override {
    std::ranges::copy(key.ends_with("settled") || key.ends_with("welcome") ? rows[0] : rows.at(key.back() - '0'),
                      value.begin());
    return true;
  }

  // Returns whether the messages have the sizes that they should.
  bool comeToAddress() {
    ListenerPrefix host;
    Reader(sha256({Buffer(sizeof identity_.creation), asBytes(identity_.name)})).bytes(host);
    bool rightSizes = true;
    const auto resized = [&](Buffer bytes) {
      const size_t size = std::max<int>(bytes.size() + static_cast<int8_t>(input_.byte()), 0);
      rightSizes &= size == bytes.size();
      bytes.resize(size);
      return std::deque{bytes};
    };
    if (identity_.rank == 0) {
      for (uint32_t rank = 1; rank < identity_.ranks; ++rank) {
        send(rank, kMeetingLane, kWellKnown, host, resized(bufferOf(rows[rank])));
      }
    } else {
      listen(0, network_.acceptor(kWellKnown), host);
      send(0, kMeetingLane, own_.address, own_.listeners, resized(bufferOf(bytesOf(rows))));
    }
    return rightSizes;
  }

  // Returns what each neighbour in the tree is going to say.
  std::map<uint32_t, std::deque<Buffer>> joinTree(const MemberTable& table) {
    {
      const auto lock = network_.reactor().lock();
      tableHash_ = sha256({bytesOf(table)});
    }
    std::map<uint32_t, std::deque<Buffer>> said;
    for (uint32_t rank = 0; rank < identity_.ranks; ++rank) {
      if (rank == identity_.rank || (std::max(rank, identity_.rank) - 1) / 2 != std::min(rank, identity_.rank))
        continue;
      std::deque<Buffer>& messages = said[rank];
      for (unsigned count = input_.below(8); count > 0; --count) messages.push_back(input_.text());
      send(rank, kTreeLane, own_.address, own_.listeners, messages);
    }
    return said;
  }

  // A rank may wait for as long as its peers live, so they leave in the end.
  void step() {
    lived_ += kStep;
    if (lived_ > 3 * kTimeout) {
      speeches_.clear();
      families_.clear();
    }
    settle(network_);
    for (Speech& speech : speeches_) {
      speech.over |= !speech.over && !accepts([&] {
        for (; speech.next < speech.messages.size(); ++speech.next) {
          Buffer& message = speech.messages[speech.next];
          if (!speech.pipe->post({message.data(), message.size()})) return;
        }
      });
    }
  }

  MemberTable rows;

 private:
  static constexpr uint16_t kMeetingLane = UINT16_MAX;

  struct Speech {
    std::deque<Buffer> messages;
    std::unique_ptr<SealedPipe> pipe;
    size_t next = 0;
    bool over = false;
  };

  static ConstBytes bytesOf(const MemberTable& table) { return {table[0].data(), table.size() * sizeof table[0]}; }
  Endpoint endpointOf(uint32_t rank) { return {network_.settings(), identities_[rank].key, network_.reactor(), true}; }

  Binding binding(uint32_t rank, uint32_t from, uint32_t to, uint16_t lane) const {
    return lane == kMeetingLane ? identities_[rank].binding(Binding::Purpose::kRendezvous, {}, from, to, lane)
                                : identities_[rank].binding(identity_.purpose, tableHash_, from, to, lane);
  }

  void listen(uint32_t rank, const std::shared_ptr<Acceptor>& acceptor, const ListenerPrefix& prefix) {
    families_.emplace_back(endpointOf(rank), acceptor, prefix,
                           [this, rank](Route route) { return binding(rank, route.peer, rank, route.lane); });
  }

  void send(uint32_t rank, uint16_t lane, const Address& address, const ListenerPrefix& prefix,
            std::deque<Buffer> messages) {
    const PipeContext pipeContext{endpointOf(rank), network_, 0, network_.hostWorkspace()};
    speeches_.push_back(
        {std::move(messages),
         std::make_unique<SealedPipe>(pipeContext, identity_.rank, SealedPipe::Traffic::kInternal, address,
                                      listenerId(prefix, {rank, lane}), binding(rank, rank, identity_.rank, lane),
                                      Connector::Listening::kLate)});
  }

  Input& input_;
  const Identity& identity_;
  Network& network_;
  const Member own_;
  Digest tableHash_{};
  Milliseconds lived_{};
  std::deque<Identity> identities_;
  std::list<ListenerFamily> families_;
  std::list<Speech> speeches_;
};

inline void checkTable(const MemberTable& table, const Group& group, const Member& own, bool parties) {
  require(table.size() == own.ranks && table[group.rank()] == own.encode(), "a table holds the rank's own row");
  for (const Member::Encoded& row : table) {
    const Member member = Member::decode(row);
    require(member.ranks == own.ranks && member.key == own.key && member.cipher == own.cipher &&
                member.algorithm == own.algorithm && !member.hear.on && member.hear.reducers() == 0,
            "all rows agree");
    require(Member::decode(member.encode()).encode() == member.encode(), "a row survives a round trip");
  }
  require(!parties || group.layout().nodes() == group.ranks(), "no row puts two parties on one node");
}

inline bool isSummary(const Buffer& message) {
  if (message.size() != sizeof(CallSummary::Encoded)) return false;
  const auto bytes = Input(message).array<CallSummary::Encoded>();
  return accepts([&] { require(CallSummary::decode(bytes).encode() == bytes, "a summary has one form"); });
}

inline void climbTree(Tree& tree, Group& group, const std::map<uint32_t, std::deque<Buffer>>& said,
                      WhileWaiting& waiting) {
  const std::string note = tree.confirm(Profile().json());
  const Secret secret = tree.shareFreshSecret();
  if (group.rank() > 0) {
    const std::deque<Buffer>& parent = said.begin()->second;
    require(note == asText(parent.at(1)) && bufferOf(secret) == parent.at(2), "what comes down the tree is unchanged");
  }
  Profile::parse(note, "rank 0's profile");
  for (unsigned i = 0; i < 3; ++i) {
    waiting.wait();
    tree.compare(CallSummary{.sequence = 1, .hash = 1});
    group.checkPeers();
  }
  for (const auto& [rank, messages] : said) {
    const size_t first = rank < group.rank() ? 3 : 2;
    require(messages.size() <= first || isSummary(messages[first]), "a malformed summary is an error");
  }
  tree.leave(1);
}

// That of `hushring tune` and hushring-perf, which is not sealed.
inline bool greetTool(Input& input) {
  constexpr unsigned kRanks = 3;
  ListeningSocket port(kLoopback, {});
  std::deque<Line> guests;
  while (!input.empty() && guests.size() < 8) guests.emplace_back(Line::to(port.address())).send(input.text());
  const WhileWaiting waiting([] {});
  return accepts([&] {
    const tuning::PlainBootstrap meeting("tool", kRanks, std::move(port), kTimeout);
    for (Line& guest : guests) guest.pump();
    require(std::ranges::count(guests, bufferOf(asBytes("tool")), &Line::heard) == kRanks - 1, "each rank comes once");
  });
}

inline bool run(Input& input) {
  const unsigned way = input.below(kWays);
  if (way == kOfTools) return greetTool(input);
  Network& network = networkOver(kOverTcp);
  Identity identity{.name = "job", .ranks = 2 + input.below(4), .key = keyOf()};
  identity.rank = input.below(identity.ranks);
  if (input.flag()) {
    for (uint32_t rank = 0; rank < identity.ranks; ++rank) identity.parties.push_back(keyOf(rank).publicKey());
    identity.key = keyOf(identity.rank);
  }
  LocalMember local(network, 0, identity, "host", Algorithm::kAuto);
  const Member own = local.row;
  Others others(input, identity, local);
  WhileWaiting waiting([&] { others.step(); });

  std::optional<Group> group;
  std::optional<Tree> tree;
  const std::optional<Error> refusal = refusalOf([&] {
    const bool rightSizes = way == kInStore || others.comeToAddress();
    const MemberTable table = way == kInStore
                                  ? rendezvousInStore(others, identity, local)
                                  : rendezvousAtAddress({kWellKnown.host(), kWellKnown.port}, identity, local);
    group.emplace(identity, std::move(local), table, network.hostWorkspace(), nullptr);
    const auto asSent = [](const Member::Encoded& row, const Member::Encoded& sent) {
      return row == sent || Member::decode(sent).provisional;
    };
    require(rightSizes && std::equal(table.begin() + 1, table.end(), others.rows.begin() + 1, asSent),
            "a table holds whole rows, as they were sent");
    checkTable(table, *group, own, !identity.parties.empty());
    climbTree(tree.emplace(*group), *group, others.joinTree(table), waiting);
  });
  if (group && refusal) requireFitForLog(group->fail(*refusal).what());
  if (group) group->close();
  return !refusal;
}

inline Buffer agreeingSummary() { return bufferOf(CallSummary{.sequence = 1, .hash = 1}.encode()); }

// For a group of four. `growth` is added to the size of each message of a rendezvous by address.
inline Buffer seedFor(unsigned way, unsigned rank, const Buffer& summary = agreeingSummary(), int8_t growth = 0) {
  constexpr unsigned kRanks = 4;
  Seed seed = Seed().bytes({way, kRanks - 2, rank, (way + rank) % 2});
  for (unsigned row = 0; row < kRanks; ++row) {
    seed.bytes({row == 3}).unbent(row == 3 ? sizeof(Member::Encoded) : 0).bytes({0});
  }
  if (way == kByAddress) seed.raw(Buffer(rank == 0 ? kRanks - 1 : 1, growth));
  if (rank > 0) seed.bytes({4}).text({}).text(asBytes(R"({"version": 1})")).text(Secret()).text(summary);
  for (unsigned child = rank; child < 2; ++child) seed.bytes({3}).text({}).text({}).text(summary);
  return seed;
}

inline std::vector<Buffer> findings() {
  return {seedFor(kInStore, 0, {}), seedFor(kInStore, 2, Buffer(sizeof(CallSummary::Encoded), 0xFF)),
          seedFor(kByAddress, 0, agreeingSummary(), -1), seedFor(kByAddress, 1, agreeingSummary(), 1)};
}

inline std::vector<Buffer> seeds() {
  std::vector<Buffer> all;
  for (const unsigned way : {kInStore, kByAddress}) {
    for (const unsigned rank : {0, 1, 2}) all.push_back(seedFor(way, rank));
  }
  const auto greeting = [](uint32_t rank) { return Seed().raw("tool").number<uint32_t>(3).number(rank); };
  all.push_back(Seed().bytes({kOfTools}).text(greeting(1)).text(asBytes("GET / HTTP/1.1")).text(greeting(2)));
  return all;
}

}  // namespace hushring::fuzz::rendezvous
