#include "base/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include <filesystem>

#include "base/file.h"
#include "base/text.h"

namespace hushring {
namespace {

constexpr int kMaxNodes = 64;

cpu_set_t coresIn(std::string_view list) {
  cpu_set_t cores{};
  for (const std::string_view range : split(list, ',')) {
    const size_t dash = range.find('-');
    const auto first = parseCount(range.substr(0, dash)), last = parseCount(range.substr(dash + 1));
    if (!first || !last) continue;
    for (uint64_t core = *first; core <= *last && core < CPU_SETSIZE; ++core) CPU_SET(core, &cores);
  }
  return cores;
}

}  // namespace

NumaNode NumaNode::ofDevice(const std::string& folder, const std::string& root) {
  const std::string nodes = root + "/sys/devices/system/node/";
  const auto number = parseCount(readSystemFile(folder + "/numa_node").value_or(""));
  if (!number || *number >= kMaxNodes || parseCount(readSystemFile(nodes + "online").value_or("0"))) return {};
  return {static_cast<int>(*number), readSystemFile(concat(nodes, "node", *number, "/cpulist")).value_or("")};
}

void NumaNode::preferFor(Bytes memory) const {
  if (number < 0) return;
  const uint64_t mask = uint64_t{1} << number;
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_PREFERRED, &mask, kMaxNodes + 1, 0);
}

NumaScope::NumaScope(const NumaNode& node) {
  cpu_set_t own{}, allowed{}, chosen = coresIn(node.cores);
  // Take the allowed cores from the main thread, because NCCL narrows the affinity of its own threads.
  if (sched_getaffinity(0, sizeof own, &own) != 0 || sched_getaffinity(getpid(), sizeof allowed, &allowed) != 0) return;
  CPU_AND(&chosen, &chosen, &allowed);
  if (CPU_COUNT(&chosen) > 0 && sched_setaffinity(0, sizeof chosen, &chosen) == 0) previous_ = own;
}

NumaScope::~NumaScope() {
  if (previous_) sched_setaffinity(0, sizeof *previous_, &*previous_);
}

}  // namespace hushring
