#include "nccl/node_engine.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"

namespace hushring::nccl {
namespace {

struct Open {
  std::mutex mutex;
  std::vector<NodeEngine*> all;
  bool warned = false;
};

Open& openOnes() {
  static Open& open = *new Open;  // NCCL's threads may outlive the static destructors
  return open;
}

// The marker's name. It is in the abstract Unix socket namespace, which NCCL's own ranks use to find each other, and
// where a name disappears with its process.
sockaddr_un nameOf(uint64_t commId) {
  const char* const hostId = std::getenv("NCCL_HOSTID");
  const size_t node = std::hash<std::string>()(hostId ? hostId : hostName());
  sockaddr_un address{.sun_family = AF_UNIX};
  concat("hushring-host-engine-", commId, '-', node).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

Descriptor openSocket() { return Descriptor(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)); }

}  // namespace

// A process that offers only host pointers for one communicator does so for all, so it then marks this one too.
NodeEngine::NodeEngine(uint64_t commId, bool onHost) : commId_(commId), host_(onHost || anyIsHost()) {
  if (host_) {
    const sockaddr_un name = nameOf(commId);
    marker_ = openSocket();
    if (!marker_ ||
        (bind(marker_.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) && errno != EADDRINUSE)) {
      logWarning("cannot tell this node's other ranks that this one uses the host engine: ", describeErrno());
    }
  }
  Open& open = openOnes();
  const std::lock_guard lock(open.mutex);
  open.all.push_back(this);
}

NodeEngine::~NodeEngine() {
  Open& open = openOnes();
  const std::lock_guard lock(open.mutex);
  std::erase(open.all, this);
}

bool NodeEngine::isHost(uint64_t commId) {
  Open& open = openOnes();
  const std::lock_guard lock(open.mutex);
  return std::ranges::any_of(open.all, [&](NodeEngine* each) { return each->commId_ == commId && each->settle(); });
}

bool NodeEngine::anyIsHost() {
  Open& open = openOnes();
  const std::lock_guard lock(open.mutex);
  return std::ranges::any_of(open.all, [](NodeEngine* each) { return each->settle(); });
}

// A positive answer is cached, since the rank that holds the marker may close its communicator first.
bool NodeEngine::settle() {
  if (host_) return true;
  const sockaddr_un name = nameOf(commId_);
  const Descriptor probe = openSocket();
  if (!probe) return true;  // host pointers suit every rank
  host_ = connect(probe.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0;
  if (host_ && !std::exchange(openOnes().warned, true)) {
    logWarning(
        "falling back to the host engine, which seals on the CPU: another rank of this node uses it, and NCCL gives "
        "all of a node's ranks the same kind of buffers");
  }
  return host_;
}

}  // namespace hushring::nccl
