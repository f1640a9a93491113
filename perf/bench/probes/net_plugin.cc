#include "probes/net_plugin.h"

#include <dlfcn.h>

#include <cstdarg>
#include <cstdio>
#include <filesystem>

#include "base/error.h"
#include "crypto/job_key.h"

namespace hushring::perf {
namespace {

[[gnu::format(printf, 5, 6)]] void logWarnings(nccl::LogLevel level, unsigned long, const char*, int,
                                               const char* format, ...) {
  if (level != nccl::LogLevel::kWarn) return;
  va_list arguments;
  va_start(arguments, format);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  std::fputc('\n', stderr);
}

// The start of NCCL's profiler table, as far as this probe needs it.
struct ProfilerTable {
  const char* name;
  nccl::Call<void**, uint64_t, int*, const char*, int /*nodes*/, int /*ranks*/, int /*rank*/, nccl::Logger> init;
};

void check(nccl::Result result) {
  if (result != nccl::Result::kSuccess) throw Error(Error::kRemote, "the plugin returned ", static_cast<int>(result));
}

}  // namespace

void useThrowAwayKey() {
  unsetenv("HUSHRING_KEY_FILE");
  setenv("HUSHRING_KEY", std::string(asText(JobKey::generate().line())).c_str(), 1);
}

NetPlugin::NetPlugin(const std::string& interface, bool onDevice)
    : pointerType_(onDevice ? nccl::kDevicePointer : nccl::kHostPointer) {
  setenv("NCCL_NET", "hushring", 1);
  setenv("NCCL_SOCKET_IFNAME", ('=' + interface).c_str(), 1);
  setenv("HUSHRING_ENGINE", onDevice ? "device" : "host", 1);
  const auto path = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../lib/libnccl-net-hushring.so";
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library) table_ = static_cast<const nccl::NetTable<11>*>(dlsym(library, "ncclNetPlugin_v11"));
  if (!table_) throw Error(Error::kUsage, dlerror());
  check(table_->init(&context_, 1, nullptr, logWarnings, nullptr));
  if (!onDevice) return;
  const auto* const profiler = static_cast<const ProfilerTable*>(dlsym(library, "ncclProfiler_v5"));
  if (!profiler) throw Error(Error::kUsage, dlerror());
  void* context = nullptr;
  int events = 0;
  check(profiler->init(&context, 1, &events, "probe", 2, 2, 0, logWarnings));
}

NetPlugin::Listener NetPlugin::listen() {
  Listener listener;
  check(table_->listen(context_, 0, listener.handle.data(), &listener.object));
  return listener;
}

std::array<NetPlugin::Connection, 2> NetPlugin::join(Handle peer, const Listener& listener, Bytes memory) {
  Connection out{.sends = true}, in;
  while (!out.object || !in.object) {
    if (!out.object) check(table_->connect(context_, 0, peer.data(), &out.object, nullptr));
    if (!in.object) check(table_->accept(listener.object, &in.object, nullptr));
    sched_yield();  // the handshake runs on another thread, perhaps on this core
  }
  check(table_->closeListen(listener.object));
  for (Connection* each : {&out, &in})
    check(table_->regMr(each->object, memory.data(), memory.size(), pointerType_, &each->region));
  return {out, in};
}

void NetPlugin::close(const Connection& connection) noexcept {
  table_->deregMr(connection.object, connection.region);
  (connection.sends ? table_->closeSend : table_->closeRecv)(connection.object);
}

void* NetPlugin::post(const Connection& connection, Bytes buffer) {
  void *request = nullptr, *data = buffer.data(), *region = connection.region;
  size_t bytes = buffer.size();
  int tag = 0;
  check(connection.sends ? table_->isend(connection.object, data, bytes, tag, region, nullptr, &request)
                         : table_->irecv(connection.object, 1, &data, &bytes, &tag, &region, nullptr, &request));
  return request;
}

bool NetPlugin::finished(void* request) {
  int done = 0, bytes = 0;
  check(table_->test(request, &done, &bytes));
  return done;
}

}  // namespace hushring::perf
