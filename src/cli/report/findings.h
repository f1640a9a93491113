// Judges a job by its processes' stats.
#pragma once

#include <map>
#include <set>

#include "cli/report/process.h"

namespace hushring::cli::report {

struct Findings {
  // Some processes, by the ranks that they hold and the number of those that hold none.
  struct Who {
    std::set<uint32_t> ranks;
    size_t others = 0;

    void add(const Process& process);
    // "ranks 0-7, 9 and 2 other processes"
    std::string text() const;
  };
  // Those that ran alike.
  struct Group {
    Who who;
    uint64_t sentBytes = 0, guardedBytes = 0;
  };
  struct Setup {
    std::string engine, transport, cipher, guard, version;
    auto operator<=>(const Setup&) const = default;
  };
  struct SlowPeer {
    std::string name;
    Who who;
    double bytesPerSecond, seconds;
  };
  struct Problem {
    const char* kind;
    std::string file, detail;  // `file` is empty if it is about no one file
  };

  std::string job, fingerprint;
  uint32_t ranks = 0;
  size_t ranksFound = 0;
  std::map<Setup, Group> groups;
  double usualBytesPerSecond = 0;
  std::vector<SlowPeer> slowPeers;  // the slowest first
  std::map<std::string, Who> inClear;
  std::vector<Problem> problems;
  std::vector<std::string> notes;

  bool sealed() const { return problems.empty() && inClear.empty(); }
};

Findings judge(const std::vector<std::string>& files);

}  // namespace hushring::cli::report
