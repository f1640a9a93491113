// What a process knows of itself and its peers, as evidence that its job was sealed. The names in it are a stable
// interface: see docs/guide/evidence.md.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

namespace hushring {

struct Settings;

// Begins this library's part in the process's stats, and keeps HUSHRING_STATS_FILE current from then on. A forked child
// begins anew when it calls this.
void startStats(const Settings& settings);

// Sets a string that is reported with the counters, such as "engine".
void setStatsLabel(std::string_view name, std::string_view value);
// The first of the largest communicators gives the process its rank, unless a launcher has placed it among as many.
// Returns whether this is that communicator.
bool noteRank(uint64_t communicator, uint32_t rank, uint32_t ranks);
// Names a way to other nodes that is not sealed.
void noteInClear(std::string_view what);

// Payload to and from one peer over one transport, summed over its connections.
struct PeerTraffic {
  std::atomic<uint64_t> connections, sentBytes, receivedBytes;
  std::atomic<uint64_t> sendingNanoseconds;  // for which a send was pending
};
// Counts a connection. The result lasts as long as the process.
PeerTraffic& connectedTo(std::string_view name, std::string_view address, std::string_view transport);

// Prints the job's line on standard error if this process is its first rank, and has not yet. One that does not know
// its rank prints it only with `evenIfUnplaced`.
void printSummary(bool evenIfUnplaced) noexcept;

// Logs a warning if the file cannot be written.
void writeStatsFile() noexcept;
// The same if anything has changed, unless the file is a pipe. For what must not be lost to a kill.
void refreshStatsFile() noexcept;
// Writes it as at exit, for a process that leaves without running its exit handlers.
void endStats() noexcept;
// In a pattern, %h is the host and %p the process.
std::string statsPath(std::string_view pattern);

}  // namespace hushring
