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

  // The node of the device with this sysfs folder, or "any" on a single-node machine. `root` prefixes /sys.
  static NumaNode ofDevice(const std::string& folder, const std::string& root = "");

  // Asks the kernel to place `memory` on this node. It affects only pages that have not been touched yet.
  void preferFor(Bytes memory) const;
};

// Binds the calling thread, until the end of the scope, to the node's cores that the process may use, if there are any.
// Threads started meanwhile keep that affinity, and the pages that they touch first are placed on the node.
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
