#include "coll/bootstrap/rendezvous.h"

#include <algorithm>
#include <list>
#include <map>

#include "coll/bootstrap/address_choice.h"
#include "coll/group/backoff.h"
#include "coll/group/sealed_pipe.h"
#include "net/connection/liveness.h"
#include "net/transport/tcp/routing.h"

namespace hushring {
namespace {

constexpr uint16_t kLane = UINT16_MAX;  // distinct from every lane of a group
constexpr size_t kRepliesAtOnce = 32;
// A rank that has begun its handshake gets this many step limits in all, since its row may be delayed by TCP's
// back-off.
constexpr int kStepsToArrive = 3;

std::string absentRanks(const std::vector<uint32_t>& ranks, const Identity& identity, const std::string& limit) {
  std::string list;
  for (size_t i = 0; i < std::min<size_t>(ranks.size(), 5); ++i) list += concat(i ? ", " : "", ranks[i]);
  return concat(ranks.size() > 1 ? "ranks " : "rank ", list, ranks.size() > 5 ? " and others" : "", " of ",
                identity.ranks, " did not join within ", limit,
                ": not started, unable to reach rank 0, or with another key, name or creation number");
}

template <class Places>
Address findRankZero(const Places& places, const ListenerId& listener, Milliseconds timeout) {
  try {
    return findListener(places, listener, timeout);
  } catch (const Error& error) {
    throw Error(error.kind(), "rank 0: ", error.what());
  }
}

class AddressRendezvous {
 public:
  AddressRendezvous(const Identity& identity, LocalMember& local)
      : identity_(identity), local_(local), settings_(local.network.settings()) {
    settings_.cipher = Cipher::kAes256Gcm;  // so that ranks whose ciphers differ can all be told
    std::array<uint8_t, sizeof identity.creation> creation;
    Writer(creation).number(identity.creation);
    Reader(sha256({creation, asBytes(identity.name)})).bytes(rootListeners_);
  }

  MemberTable runAsRoot(const HostAndPort& where) {
    const bool samePort = local_.hasGivenAddress(0) && local_.row.address.port == where.port;
    ListenerFamily listeners(
        context_.endpoint,
        samePort ? local_.acceptor : local_.network.acceptor(rendezvousAddress(where, local_.row.address)),
        rootListeners_, [this](Route route) { return bindingFrom(route, route.peer > 0); });
    std::list<SealedPipe> rowPipes;
    try {
      MemberTable table = collect(listeners, rowPipes);
      chooseRootAddress(local_, table);
      settleRows(table, local_.row);
      distribute(table);
      return table;
    } catch (const Error& error) {
      for (SealedPipe& joiner : rowPipes) joiner.abort(error);
      listeners.abort(error);
      throw;
    }
  }

  MemberTable runAsPeer(const HostAndPort& where) {
    const Address root = findRoot(where);
    chooseAddressTowardRoot(local_, root);
    Member::Encoded row = local_.row.encode();  // these two outlive the pipes that point to them
    MemberTable table(kMaxRanksByAddress);
    ListenerFamily listeners(context_.endpoint, local_.acceptor, local_.row.listeners,
                             [this](Route route) { return bindingFrom(route, route.peer == 0); });
    const std::unique_ptr<SealedPipe> out = dial(0, root, rootListeners_, Connector::Listening::kLate);
    Backoff backoff;
    try {
      while (!out->post({row.data(), row.size()})) backoff.pause();
    } catch (const Error& error) {
      if (error.kind() != Error::kAuthentication) throw;
      throw Error(Error::kAuthentication, "the keys differ: rank 0 refused this rank's ",
                  identity_.parties.empty() ? "job key, whose fingerprint is " + hex(local_.row.key)
                                            : std::string("party key, or is not the party that its public key names"));
    }

    SealedPipe in(context_, 0, SealedPipe::Traffic::kInternal, listeners.listener({0, kLane}));
    // One step longer than rank 0 waits. Rank 0 started first, and reports the cause when it gives up.
    AwakeTimer deadline((kStepsToArrive + 1) * stepLimit(settings_.timeout));
    std::optional<AwakeTimer> lastBytes;
    for (bool posted = false;; backoff.pause()) {
      out->poll();
      posted = posted || in.post(messageOf(table));
      if (const std::optional<uint64_t> bytes = in.poll()) {
        if (*bytes % sizeof(Member::Encoded)) throw Error(Error::kRemote, "rank 0's member table ends within a row");
        table.resize(*bytes / sizeof(Member::Encoded));
        if (!table.empty()) requireAgreement(Member::decode(table[0]), 0, local_.row, identity_.rank);
        if (identity_.rank < table.size()) adoptSettledRow(local_, table[identity_.rank]);
        return table;
      }
      Control& control = *out->control();
      control.await();
      if (control.failed())
        throw Error(Error::kRemote, "rank 0: ", control.peerReport().value_or(control.failure().what()));
      if (control.peerDied())
        throw Error(Error::kRemote, "in the rendezvous, the connection to rank 0 ", kEndedUncleanly);
      // Rank 0 closes only after it has sent every table, so ours is then already on its way.
      if (control.peerLeft() && !lastBytes) lastBytes.emplace(settings_.timeout);
      if (deadline.expired() || (lastBytes && lastBytes->expired())) {
        throw Error(Error::kRemote, "rank 0 did not send the member table, or it was lost");
      }
    }
  }

 private:
  struct Reply {
    uint32_t rank;
    std::unique_ptr<SealedPipe> pipe;
    bool posted = false;
  };

  static Message messageOf(MemberTable& table) { return {table[0].data(), table.size() * sizeof(Member::Encoded)}; }

  Address findRoot(const HostAndPort& where) const {
    // A rank that must choose an interface needs a route to rank 0, which is certain to exist once rank 0 has answered.
    const std::optional<Address> literal = literalAddress(where);
    if (literal && local_.choice == LocalMember::Choice::kNone) return *literal;
    return findRankZero(where, listenerId(rootListeners_, {identity_.rank, kLane}), settings_.timeout);
  }

  std::optional<Binding> bindingFrom(Route route, bool expected) const {
    if (!expected || route.peer >= identity_.ranks || route.lane != kLane) return std::nullopt;
    return identity_.binding(Binding::Purpose::kRendezvous, {}, route.peer, identity_.rank, kLane);
  }

  std::unique_ptr<SealedPipe> dial(uint32_t peer, const Address& address, const ListenerPrefix& listeners,
                                   Connector::Listening listening) const {
    return std::make_unique<SealedPipe>(
        context_, peer, SealedPipe::Traffic::kInternal, address, listenerId(listeners, {identity_.rank, kLane}),
        identity_.binding(Binding::Purpose::kRendezvous, {}, identity_.rank, peer, kLane), listening);
  }

  MemberTable collect(ListenerFamily& listeners, std::list<SealedPipe>& rowPipes) {
    MemberTable& table = rows_;
    table.assign(identity_.ranks, local_.row.encode());
    struct Awaited {
      uint32_t rank;
      SealedPipe& pipe;
      bool posted = false;
    };
    std::list<Awaited> awaited;
    for (uint32_t rank = 1; rank < identity_.ranks; ++rank) {
      awaited.push_back({rank, rowPipes.emplace_back(context_, rank, SealedPipe::Traffic::kInternal,
                                                     listeners.listener({rank, kLane}))});
    }
    const auto isConnecting = [&](const Awaited& joiner) {
      const auto lock = local_.network.reactor().lock();
      return !listeners.listener({joiner.rank, kLane}).idle();
    };
    AwakeTimer toBegin(stepLimit(settings_.timeout)), toArrive(kStepsToArrive * stepLimit(settings_.timeout));
    for (Backoff backoff; !awaited.empty() && !toArrive.expired(); backoff.pause()) {
      if (toBegin.expired() && !std::ranges::all_of(awaited, isConnecting)) break;
      awaited.remove_if([&](Awaited& joiner) {
        joiner.posted = joiner.posted || joiner.pipe.post({table[joiner.rank].data(), sizeof(Member::Encoded)});
        const std::optional<uint64_t> bytes = joiner.pipe.poll();
        if (bytes && *bytes != sizeof(Member::Encoded)) {
          throw Error(Error::kRemote, "rank ", joiner.rank, " sent ", *bytes, " bytes, which are less than a row");
        }
        return bytes.has_value();
      });
    }
    if (awaited.empty()) return table;
    // A difference in the number of ranks would explain the absence.
    for (uint32_t rank = 1; rank < identity_.ranks; ++rank)
      requireAgreement(local_.row, 0, Member::decode(table[rank]), rank);
    std::vector<uint32_t> absent;
    const bool allBegan = std::ranges::all_of(awaited, isConnecting);
    std::optional<std::string> otherJob;
    for (const Awaited& joiner : awaited) {
      if (allBegan || !isConnecting(joiner)) absent.push_back(joiner.rank);
      if (!otherJob) otherJob = listeners.listener({joiner.rank, kLane}).otherJob();
    }
    throw Error(Error::kRemote, absentRanks(absent, identity_, describeTimeout(settings_.timeout)),
                otherJob ? ". A rank was refused because " + *otherJob : "");
  }

  void distribute(MemberTable& table) const {
    std::list<Reply> replies;
    Backoff backoff;
    for (uint32_t next = 1; next < identity_.ranks || !replies.empty(); backoff.pause()) {
      for (; next < identity_.ranks && replies.size() < kRepliesAtOnce; ++next) {
        const Member joiner = Member::decode(table[next]);
        replies.push_back(
            {next, dial(next, local_.addressOf(next, joiner), joiner.listeners, Connector::Listening::kAlready)});
      }
      // Connect the whole batch before sending to any of it: a rank that has the table stops listening, and would miss
      // our report that another rank is lost.
      if (connectAll(replies)) replies.remove_if([&](Reply& reply) { return deliver(reply, table); });
    }
  }

  bool connect(const Reply& reply) const {
    try {
      return reply.pipe->connect();
    } catch (const Error& error) {
      if (identity_.parties.empty() || error.kind() != Error::kRemote) throw;
      throw Error(error.kind(), error.what(),
                  local_.hasGivenAddress(reply.rank)
                      ? ". That party's \"address\" must lead to the same port on its machine"
                      : ". If that party is behind address translation, give it an \"address\" in the party file");
    }
  }

  bool connectAll(const std::list<Reply>& replies) const {
    bool connected = true;
    try {
      for (const Reply& reply : replies) connected &= connect(reply);
    } catch (const Error& error) {
      for (const Reply& reply : replies) reply.pipe->abort(error);
      throw;
    }
    return connected;
  }

  // Returns whether the table has been sent, or the rank is lost. A rank that is lost this late is named to all when
  // the table is confirmed.
  static bool deliver(Reply& reply, MemberTable& table) {
    try {
      reply.posted = reply.posted || reply.pipe->post(messageOf(table));
      return reply.pipe->poll().has_value();
    } catch (const Error& error) {
      if (error.kind() != Error::kRemote) throw;
      return true;
    }
  }

  const Identity& identity_;
  LocalMember& local_;
  Settings settings_;
  const PipeContext context_{{settings_, identity_.key, local_.network.reactor(), true},
                             local_.network,
                             local_.interface,
                             local_.network.hostWorkspace(local_.interface)};
  ListenerPrefix rootListeners_{};
  MemberTable rows_;  // receives point into it, so it outlives them
};

// The rendezvous through a key-value store. Every value in the store has the size of a row. The store may still hold
// the keys of an earlier run of the job, so every key that is relied on has a name that is new in this one.
class StoreRendezvous {
 public:
  StoreRendezvous(Store& store, const Identity& identity, LocalMember& local)
      : store_(store), identity_(identity), local_(local) {}

  MemberTable run() {
    MemberTable table = identity_.rank == 0 ? runAsRoot() : runAsPeer();
    if (Member::decode(table[0]).provisional) settle(table);
    return table;
  }

 private:
  static constexpr size_t kPages = 4, kAddressesOnPage = sizeof(Member::Encoded) / kTcpRouteBytes;

  // Every row holds random bytes.
  static std::string folderOf(const Member::Encoded& row) { return hex(sha256({row})).substr(0, 32) + '/'; }

  template <class... Parts>
  std::string fixedKeyOf(const Parts&... parts) const {
    return concat("hushring/", identity_.name, '/', identity_.creation, '/', parts...);
  }
  template <class... Parts>
  std::string keyOf(const Parts&... parts) const {
    return fixedKeyOf(folder_, parts...);
  }

  MemberTable runAsRoot() {
    local_.row.provisional = local_.choice == LocalMember::Choice::kAny;
    folder_ = folderOf(local_.row.encode());
    if (local_.row.provisional) publishAddresses();
    store_.set(keyOf(0), local_.row.encode());

    MemberTable table(identity_.ranks, local_.row.encode());
    std::map<uint32_t, Member::Encoded> absent;  // with the last hello that was answered
    for (uint32_t rank = 0; rank < identity_.ranks; ++rank) absent[rank] = {};
    const auto hasArrived = [&](auto& entry) {
      auto& [rank, answered] = entry;
      if (store_.get(keyOf(rank), table[rank], Milliseconds(0))) return true;
      Member::Encoded hello{};
      if (store_.get(fixedKeyOf("hello", rank), hello, Milliseconds(0)) && std::exchange(answered, hello) != hello) {
        store_.set(fixedKeyOf(folderOf(hello), "welcome"), local_.row.encode());
      }
      return false;
    };
    for (Backoff backoff;; backoff.pause()) {
      for (auto each = absent.begin(); each != absent.end();) each = hasArrived(*each) ? absent.erase(each) : ++each;
      if (absent.empty() || deadline_.expired()) break;
    }
    // Only now, so that every rank that has come can name the difference too.
    for (uint32_t rank = 0; rank < identity_.ranks; ++rank) {
      if (!absent.contains(rank)) requireAgreement(local_.row, 0, Member::decode(table[rank]), rank);
    }
    if (!absent.empty()) throw absenceOf(absent.begin()->first);
    return table;
  }

  MemberTable runAsPeer() {
    const Member::Encoded hello = local_.row.encode();
    store_.set(fixedKeyOf("hello", identity_.rank), hello);
    const Member::Encoded welcome = get(fixedKeyOf(folderOf(hello), "welcome"), 0);
    folder_ = folderOf(welcome);
    if (local_.choice != LocalMember::Choice::kNone) findWayTo(Member::decode(welcome));
    store_.set(keyOf(identity_.rank), local_.row.encode());
    MemberTable table(identity_.ranks);
    for (uint32_t rank = 0; rank < identity_.ranks; ++rank) {
      table[rank] = get(keyOf(rank), rank);
      requireAgreement(Member::decode(table[0]), 0, Member::decode(table[rank]), rank);
    }
    requireAgreement(Member::decode(table[0]), 0, local_.row, identity_.rank);
    return table;
  }

  Error absenceOf(uint32_t rank) const {
    const std::string limit = store_.patience ? concat(store_.patience->count(), " ms") : describeTimeout(timeout_);
    return {Error::kRemote, absentRanks({rank}, identity_, limit)};
  }

  Member::Encoded get(const std::string& key, uint32_t author) {
    Member::Encoded value{};
    const auto wait = [&] { return std::min<Milliseconds>(deadline_.nextWait(), std::chrono::minutes(1)); };
    for (Backoff backoff; !store_.get(key, value, wait()); backoff.pause()) {
      if (deadline_.expired()) throw absenceOf(author);
    }
    return value;
  }

  // A store does not say where rank 0 is, so that rank lists its addresses and the others try them.
  void publishAddresses() {
    const std::vector<Address> addresses = offeredAddresses(local_);
    for (size_t page = 0, next = 0; page < kPages; ++page) {
      Member::Encoded value{};
      for (Writer writer(value); next < std::min(addresses.size(), (page + 1) * kAddressesOnPage); ++next) {
        writer.bytes(encodeRoute(addresses[next]));
      }
      store_.set(keyOf("addresses", page), value);
    }
  }

  void findWayTo(const Member& zero) {
    if (!zero.provisional) return useInterfaceTowardMember(local_, 0, zero);
    std::vector<Address> addresses;
    for (size_t page = 0; page < kPages; ++page) {
      const Member::Encoded value = get(keyOf("addresses", page), 0);
      for (size_t i = 0; i < kAddressesOnPage && value[i * kTcpRouteBytes] != 0; ++i) {
        addresses.push_back(decodeRoute(ConstBytes(value).subspan(i * kTcpRouteBytes, kTcpRouteBytes)));
      }
    }
    chooseAddressTowardRoot(local_, findRankZero(addresses, listenerId(zero.listeners, {}), timeout_));
    deadline_.restart();
  }

  void settle(MemberTable& table) {
    if (identity_.rank == 0) {
      chooseRootAddress(local_, table);
      store_.set(keyOf("settled"), local_.row.encode());
    }
    deadline_.restart();
    settleRows(table, identity_.rank == 0 ? local_.row : Member::decode(get(keyOf("settled"), 0)));
    adoptSettledRow(local_, table[identity_.rank]);
  }

  Store& store_;
  const Identity& identity_;
  LocalMember& local_;
  const Milliseconds timeout_ = local_.network.settings().timeout;
  // The store's own connections back off after an outage.
  AwakeTimer deadline_{store_.patience.value_or(outageLimit(timeout_))};
  std::string folder_;  // of this run's keys
};

bool namesLoopback(const HostAndPort& where) {
  const std::optional<Address> literal = literalAddress(where);
  return literal ? literal->loopback() : where.host == "localhost";
}

}  // namespace

Address resolve(const HostAndPort& where) {
  const Resolution found = lookUp(where);
  if (found.addresses.empty()) throw Error(Error::kUsage, found.failure);
  return *std::ranges::min_element(found.addresses, {}, &Address::ipv6);
}

Address listeningAddress(const HostAndPort& where) {
  return literalAddress(where) || namesLoopback(where) ? resolve(where) : everyAddress().withPort(where.port);
}

Address rendezvousAddress(const HostAndPort& where, const Address& own) {
  return own.loopback() && namesLoopback(where) ? resolve(where) : everyAddress().withPort(where.port);
}

MemberTable rendezvousAtAddress(const HostAndPort& address, const Identity& identity, LocalMember& local) {
  if (identity.ranks > kMaxRanksByAddress) {
    throw Error(Error::kUsage, "a rendezvous by address takes at most ", kMaxRanksByAddress, " ranks; use a store for ",
                identity.ranks);
  }
  AddressRendezvous rendezvous(identity, local);
  return identity.rank == 0 ? rendezvous.runAsRoot(address) : rendezvous.runAsPeer(address);
}

MemberTable rendezvousInStore(Store& store, const Identity& identity, LocalMember& local) {
  return StoreRendezvous(store, identity, local).run();
}

}  // namespace hushring
