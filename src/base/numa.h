// Keeping threads and memory on one NUMA node. All of it is advice: where the system refuses, nothing changes.
#pragma once

#include <sched.h>

#include <optional>
#include <string>

#include "base/bytes.h"

namespace hushring {

struct NumaNode {
  int number = -1;    // -1: any
  std::string cores;  // as sysfs lists them: "0-55,112-167"

  // Of the device with this folder in sysfs. On a machine with one node that is any. `root` prefixes /sys.
  static NumaNode ofDevice(const std::string& folder, const std::string& root = "");

  // For pages that have not been touched yet.
  void attract(Bytes memory) const;
};

// While it lives, the calling thread runs on those of the process's cores that are the node's, if there are any. So do
// the threads that it starts, for good, and the kernel puts the memory that they touch first on that node.
class NumaScope {
 public:
  explicit NumaScope(const NumaNode& node);
  NumaScope(const NumaScope&) = delete;
  NumaScope& operator=(const NumaScope&) = delete;
  ~NumaScope();

 private:
  std::optional<cpu_set_t> previous_;
};

}  // namespace hushring
