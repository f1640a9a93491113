// wire_bytes FRONT NODES TYPE BYTES: one allreduce on loopback, with a thread for each node, for the sake of the
// counters in HUSHRING_STATS_FILE. FRONT is api, api-shared (with shared exponents) or collnet, and TYPE is a type's
// number in NCCL.
#include <dlfcn.h>

#include <barrier>
#include <filesystem>
#include <hushring/hushring.hpp>
#include <iostream>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "engine/reduce.h"
#include "probes/net_plugin.h"

namespace hushring::perf {
namespace {

struct Job {
  std::string_view front;
  int nodes, type;
  size_t bytes;
  std::barrier<> all{nodes};
  std::vector<NetPlugin::Handle> handles{static_cast<size_t>(nodes)};
  std::mutex mutex;
  std::map<std::string, std::string> store;

  size_t count() const { return bytes / sizeOf(static_cast<DataType>(type)); }
};

int setInStore(void* context, const char* key, const void* value, size_t bytes) {
  Job& job = *static_cast<Job*>(context);
  const std::lock_guard lock(job.mutex);
  job.store[key].assign(static_cast<const char*>(value), bytes);
  return 0;
}

int getFromStore(void* context, const char* key, void* value, size_t bytes, int) {
  Job& job = *static_cast<Job*>(context);
  const std::lock_guard lock(job.mutex);
  return job.store[key].copy(static_cast<char*>(value), bytes) == bytes ? 0 : 1;
}

void throughApi(Job& job, int rank, void* data) {
  const hushring_store store{&job, setInStore, getFromStore};
  const std::string host = concat("node", rank);
  hushring_config config = HUSHRING_CONFIG_INIT;
  config.rank = rank;
  config.size = job.nodes;
  config.store = &store;
  config.host_id = host.c_str();
  Comm comm(config);
  if (job.front == "api-shared") comm.setMasking(HUSHRING_MASK_SHARED_EXPONENTS);
  comm.allreduce(data, data, job.count(), static_cast<hushring_type>(job.type), HUSHRING_SUM);
}

void throughCollNet(Job& job, int rank, void* data) {
  const auto path = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../lib/libnccl-net-hushring.so";
  void* const library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) throw Error(Error::kUsage, dlerror());
  const auto& table = *static_cast<nccl::CollNetTable<11>*>(dlsym(library, "ncclCollNetPlugin_v11"));
  const auto require = [](nccl::Result result) {
    if (result != nccl::Result::kSuccess) throw Error(Error::kRemote, "the plugin returned ", static_cast<int>(result));
  };
  void *context = nullptr, *listener = nullptr, *group = nullptr, *region = nullptr, *request = nullptr;
  require(table.init(&context, 1, nullptr));
  require(table.listen(context, 0, job.handles[rank].data(), &listener));
  job.all.arrive_and_wait();
  std::vector<void*> handles(job.nodes);
  std::ranges::transform(job.handles, handles.begin(), [](auto& handle) { return handle.data(); });
  require(table.connect(handles.data(), job.nodes, rank, listener, &group));
  require(table.regMr(group, data, job.bytes, nccl::kHostPointer, &region));
  require(table.iallreduce(group, data, data, job.count(), job.type, HUSHRING_SUM, region, region, &request));
  for (int done = 0; !done; std::this_thread::yield()) require(table.test(request, &done, nullptr));
  require(table.deregMr(group, region));
  require(table.closeColl(group));
  require(table.finalize(context));
}

}  // namespace
}  // namespace hushring::perf

int main(int argc, char** argv) {
  using namespace hushring::perf;
  if (argc != 5) {
    std::cerr << "usage: wire_bytes api|api-shared|collnet NODES TYPE BYTES\n";
    return 2;
  }
  useThrowAwayKey();
  Job job{argv[1], std::stoi(argv[2]), std::stoi(argv[3]), std::stoul(argv[4])};
  std::vector<std::jthread> nodes(job.nodes);
  for (int rank = 0; rank < job.nodes; ++rank) {
    nodes[rank] = std::jthread([&, rank] {
      try {
        std::vector<uint8_t> data(job.bytes);
        (job.front.starts_with("api") ? throughApi : throughCollNet)(job, rank, data.data());
      } catch (const std::exception& error) {
        std::cerr << "wire_bytes: " << error.what() << '\n';
        std::_Exit(1);
      }
    });
  }
}
