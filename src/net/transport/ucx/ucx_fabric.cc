#include "net/transport/ucx/ucx_fabric.h"

#include <algorithm>
#include <future>
#include <set>

#include "base/awake_timer.h"
#include "base/error.h"
#include "base/thread.h"
#include "net/transport/locked_memory.h"
#include "net/transport/ucx/ucx_socket.h"
#include "net/transport/ucx/variables.h"

namespace hushring::ucx {
namespace {

// UCX gets host memory only, and its GPU transports would call CUDA on NCCL's threads. So of the user's UCX_TLS, which
// may be meant for MPI too, only the network's transports count.
std::string networkTransports(std::string_view wanted, bool rdma) {
  if (!rdma) return "tcp";
  if (wanted.starts_with('^')) return concat(wanted, ",cuda,rocm,sm,self");
  std::string kept;
  for (const std::string_view item : split(wanted, ',')) {
    if (!item.starts_with("rc") && !item.starts_with("dc") && !item.starts_with("ud")) continue;
    kept += concat(kept.empty() ? "" : ",", item);
  }
  return kept.empty() ? "ib" : kept;
}

// UCX starts a thread of its own. Like ours it must take none of the process's signals, and stay near the NIC. It may
// also never return, so `make` must own all that it uses.
template <class Make>
auto onOurThread(const NumaNode& node, std::chrono::milliseconds timeout, const Make& make) {
  constexpr std::chrono::milliseconds kShortestWait(30'000);  // a start takes seconds on a busy node
  using Task = std::packaged_task<decltype(make())()>;
  auto task = std::make_unique<Task>([node, make] {
    const NumaScope near(node);
    return make();
  });
  auto made = task->get_future();
  std::thread thread = startThread("hushring-ucx", [&running = *task] { running(); });
  AwakeTimer timer(std::max(timeout, kShortestWait));
  while (made.wait_for(timer.nextWait()) != std::future_status::ready) {
    if (!timer.expired()) continue;
    thread.detach();
    std::ignore = task.release();
    throw Error(Error::kSystem, "UCX cannot start within the time-out; if little memory may be locked, ",
                kHowToLockMore);
  }
  thread.join();
  return made.get();
}

// The plugin and the C API never destroy their network, so its threads must be kept out of UCX's teardown at exit.
class RetiredAtExit {
 public:
  static RetiredAtExit& get() {
    static auto* const instance = new RetiredAtExit;
    return *instance;
  }

  // Whether this is a forked copy of a process that had started a worker.
  static bool inherited() { return made_ && made_.load()->mark_.inherited(); }

  void add(Worker& worker) {
    const std::lock_guard lock(mutex_);
    workers_.insert(&worker);
  }
  void remove(Worker& worker) {
    const std::lock_guard lock(mutex_);
    workers_.erase(&worker);
  }

 private:
  RetiredAtExit() {
    on_exit([](int, void* self) { static_cast<RetiredAtExit*>(self)->retireAll(); }, this);
    made_ = this;
  }

  void retireAll() {
    if (mark_.inherited()) return;
    const std::lock_guard lock(mutex_);
    for (Worker* worker : workers_) worker->retire();
  }

  static inline std::atomic<const RetiredAtExit*> made_;
  const ForkMark mark_;
  std::mutex mutex_;
  std::set<Worker*> workers_;
};

// A rank seldom uses more than a few of a node's NICs, so each gets its worker at first use.
class UcxFabric final : public Fabric {
 public:
  UcxFabric(const std::string& file, const std::vector<Interface>& nics, std::string transports,
            std::chrono::milliseconds timeout)
      : nics_(nics), transports_(std::move(transports)), timeout_(timeout), workers_(nics.size()) {
    library_ = onOurThread({}, timeout_, [file, nic = nics_.at(0), wanted = transports_] {
      auto library = std::make_shared<const Library>(file);
      const Context trial(*library, nic, wanted);
      return library;
    });
  }

  // A worker reads these variables as it starts, and the environment is not to be touched once the job runs.
  void startAllOverTcp() {
    const auto sizes = setMissing(kTcpVariables);
    for (size_t nic = 0; nic < nics_.size(); ++nic) workerOn(nic);
  }

  ~UcxFabric() override {
    for (const auto& worker : workers_) {
      if (worker) RetiredAtExit::get().remove(*worker);
    }
  }

  const std::string& version() const { return library_->version; }

  unsigned socketsPerRail() const override { return 4; }  // they share an endpoint, and so cost little
  std::unique_ptr<FabricSocket> open(size_t nic, bool sending) override {
    return openFabricSocket(workerOn(nic), sending);
  }

 private:
  Worker& workerOn(size_t nic) {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<Worker>& worker = workers_.at(nic);
    if (!worker) {
      worker = onOurThread(nics_[nic].numa, timeout_, [library = library_, on = nics_[nic], wanted = transports_] {
        return std::make_unique<Worker>(*library, on, wanted);
      });
      RetiredAtExit::get().add(*worker);
    }
    return *worker;
  }

  const std::vector<Interface> nics_;
  const std::string transports_;
  const std::chrono::milliseconds timeout_;
  std::shared_ptr<const Library> library_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace

Opened openFabric(const std::string& library, const std::vector<Interface>& nics, bool rdma,
                  std::string_view transports, std::chrono::milliseconds timeout) {
  // All of a process's workers share one thread of UCX's and its epoll queue. A child lacks the thread and shares the
  // queue, so the events of its sockets would go to its parent.
  if (RetiredAtExit::inherited()) {
    throw Error(Error::kUsage, "a forked process cannot use UCX once its parent has; fork earlier, or spawn");
  }
  auto fabric = std::make_unique<UcxFabric>(library, nics, networkTransports(transports, rdma), timeout);
  if (!rdma) fabric->startAllOverTcp();
  std::string version = fabric->version();
  return {std::move(fabric), std::move(version)};
}

}  // namespace hushring::ucx
