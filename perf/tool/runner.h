// Times and checks one contender, together with the other ranks.
#pragma once

#include "base/file.h"
#include "tool/mode.h"

namespace hushring::perf {

struct Outcome {
  double microseconds = 0;  // for an iteration: the mean over the ranks
  uint64_t wrong = 0;       // elements, over all ranks and checks
};

class Runner {
 public:
  // `apart` gives the contender a process of its own, for those that set variables or hook into CUDA.
  Runner(const Plan::Contender& contender, const Options& options, World& world, bool apart);
  Runner(const Runner&) = delete;
  ~Runner();

  Outcome measure(const Trial& trial);
  // Ends the contender, on every rank.
  void finish();

 private:
  Outcome measureHere(Trial trial);
  [[noreturn]] void serve(const Plan::Contender& contender);
  void awaitChild(Bytes answer);

  const Options& options_;
  World& world_;
  std::unique_ptr<Benchmark> benchmark_;
  pid_t child_ = 0;
  Descriptor link_;  // between this process and its child
};

}  // namespace hushring::perf
