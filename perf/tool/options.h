// The command line of hushring-perf. Only main.cc parses it, since CLI11 is slow to compile.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hushring::perf {

struct Options {
  std::string mode;

  // As in nccl-tests.
  uint64_t minBytes = 32 << 20, maxBytes = 32 << 20;
  uint64_t stepBytes = 1 << 20;
  unsigned stepFactor = 1;  // 1 adds stepBytes instead
  unsigned iterations = 20, warmUps = 1, checks = 1;
  std::string type = "float", op = "sum";  // or "all"
  std::string jsonFile;

  bool onDevice = false;
  unsigned nodes = 0, ranksPerNode = 0;  // 0: not given

  std::vector<std::string> algorithms;  // none: HUSHRING_ALGO
  unsigned root = 0;

  std::string collective = "allreduce", network = "both", ncclLibrary = "libnccl.so.2";

  std::vector<std::string> commandLine;
};

}  // namespace hushring::perf
