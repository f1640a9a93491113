// `hushring tune`. Both calls throw on failure, and return the exit status otherwise.
#pragma once

#include <optional>
#include <string>

namespace hushring::tuning {

struct TuneOptions {
  std::string output = "hushring-profile.json";
  std::string listen, connect;  // HOST:PORT, in at most one of them
  std::optional<int> gpu;
  unsigned nodes = 0, ranksPerNode = 0;  // 0: not given
  bool collectives = false, onDevice = false, quick = false;

  void requireWritableOutput() const;
};
int tune(const TuneOptions& options);
int tuneCollectives(const TuneOptions& options);

}  // namespace hushring::tuning
