// One process's stats file, as far as the report needs it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hushring::cli::report {

// All text is printable ASCII.
struct Process {
  struct Peer {
    std::string name, transport;
    uint64_t sentBytes;
    double sendingSeconds;
  };

  std::string file, name;  // `name` is what its peers call it
  std::string version, job, fingerprint, cipher, engine, transport, guard, error;
  int64_t started, time;
  bool exited;
  uint32_t ranks;  // 0 if it is no rank, or does not know
  std::vector<uint32_t> ownRanks;
  uint64_t sentBytes, guardedBytes, authFailures;  // `guardedBytes` are the guard's part of `sentBytes`
  std::vector<std::string> uncovered;
  std::vector<Peer> peers;

  // Throws with what is wrong with the file.
  static Process read(const std::string& path);
};

}  // namespace hushring::cli::report
