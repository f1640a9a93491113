#include "base/own_stats.h"

#include <pthread.h>

#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "base/counters.h"
#include "base/stats.h"
#include "base/text.h"

namespace hushring {
namespace {

constexpr size_t kMostPeers = 1 << 16;  // those beyond it share one entry

struct Facts {
  std::mutex mutex;
  std::map<std::string, std::string> labels;
  std::set<std::string> inClear;
  std::map<std::array<std::string, 3>, PeerTraffic> peers;  // by name, address and transport
  uint64_t communicator = 0;
  uint32_t ranks = 0;
  std::set<uint32_t> ownRanks;  // several where threads drive a GPU each
};

std::atomic<Facts*> current;

// A forked child's file holds only what is its own. It leaks its parent's facts, which another thread may have been
// changing, and to which inherited connections still refer.
const int forkStatus = pthread_atfork(nullptr, nullptr, [] {
  current = nullptr;
  resetCounters();
});

Facts& facts() {
  if (forkStatus != 0) throw std::bad_alloc();
  Facts* known = current;
  if (known) return *known;
  auto fresh = std::make_unique<Facts>();
  return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

}  // namespace

void setStatsLabel(std::string_view name, std::string_view value) {
  const std::lock_guard lock(facts().mutex);
  facts().labels[std::string(name)] = printable(value);
}

bool noteRank(uint64_t communicator, uint32_t rank, uint32_t ranks) {
  Facts& known = facts();
  const std::lock_guard lock(known.mutex);
  if (ranks > known.ranks) {
    known.communicator = communicator;
    known.ranks = ranks;
    known.ownRanks.clear();
  }
  if (ranks != known.ranks || communicator != known.communicator) return false;
  known.ownRanks.insert(rank);
  return true;
}

void noteInClear(std::string_view what) {
  const std::lock_guard lock(facts().mutex);
  facts().inClear.insert(printable(what));
}

PeerTraffic& connectedTo(std::string_view name, std::string_view address, std::string_view transport) {
  auto& peers = facts().peers;
  std::array key = {printable(name), printable(address), std::string(transport)};
  const std::lock_guard lock(facts().mutex);
  if (peers.size() >= kMostPeers && !peers.contains(key)) key = {"others", "", std::string(transport)};
  PeerTraffic& peer = peers[key];
  ++peer.connections;
  return peer;
}

nlohmann::ordered_json ownStats() {
  Facts& known = facts();
  const std::lock_guard lock(known.mutex);
  nlohmann::ordered_json json = {{"labels", known.labels},
                                 {"ranks", known.ranks},
                                 {"own_ranks", known.ownRanks},
                                 {"uncovered", known.inClear},
                                 {"peers", nlohmann::ordered_json::array()}};
  for (size_t i = 0; i < std::size(kCounterNames); ++i) json["counters"][kCounterNames[i]] = counted(Counter(i));
  for (const auto& [key, peer] : known.peers) {
    json["peers"].push_back(
        {{"name", key[0]},
         {"address", key[1]},
         {"transport", key[2]},
         {"connections", peer.connections.load()},
         {"sent_bytes", peer.sentBytes.load()},
         {"received_bytes", peer.receivedBytes.load()},
         {"sending_seconds", std::round(static_cast<double>(peer.sendingNanoseconds) / 1e6) / 1e3}});
  }
  return json;
}

}  // namespace hushring
