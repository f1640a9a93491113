// An NCCL net plugin over loopback TCP that takes every freedom that the contract gives a plugin, and aborts the
// process when its caller takes one that the contract does not give. STRICT_PLUGIN_FAULT names a call that fails, or a
// flaw: no_devices, gpu_only, held_up. STRICT_PLUGIN_RULES lists further rules, which real plugins need and not every
// test can keep:
//   clean_closes  no request is outstanding at a close
//   whole_pages   registered memory starts on a page
//   one_caller    a listener is accepted by the thread that made it
//   two_threads   as in NCCL, no thread both sets connections up and transfers
// With STRICT_PLUGIN_GPU it takes softgpu's device memory, in the ways listed: dmabuf, peermem. With neither it only
// claims to. What it receives there becomes visible at iflush.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <string_view>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/nccl_abi.h"

namespace hushring::nccl {
namespace {

constexpr Result kOk = Result::kSuccess;
constexpr int kDevices = 2, kMaxRequests = 8;
constexpr int kSlowCalls = 20;  // of connect and of accept, before either does anything

void require(bool kept, const char* rule) {
  if (kept) return;
  std::fprintf(stderr, "strict plugin: the caller broke a rule: %s\n", rule);
  std::abort();
}

bool is(const char* name, std::string_view value) { return std::getenv(name) && std::getenv(name) == value; }
bool faulty(std::string_view name) { return is("STRICT_PLUGIN_FAULT", name); }

bool demands(const char* rule) {
  const char* const rules = std::getenv("STRICT_PLUGIN_RULES");
  return rules && std::strstr(rules, rule);
}

bool reachesGpuBy(const char* way) {
  const char* const ways = std::getenv("STRICT_PLUGIN_GPU");
  return ways && std::strstr(ways, way);
}

enum class Duty { kSetUp, kTransfer };

void onThreadFor(Duty duty) {
  static const bool kDemanded = demands("two_threads");
  thread_local const Duty kFirst = duty;
  require(!kDemanded || duty == kFirst, "one thread both sets up and transfers");
}

Logger logger;
std::atomic<int> contexts;

// Every byte counts.
struct Handle {
  uint16_t port;
  std::array<uint8_t, kHandleBytes - 10> pattern;
  struct Connection* pending;  // the connecting side's, between tries
};
static_assert(sizeof(Handle) == kHandleBytes);

struct Listener {
  int socket, calls = 0;
  bool accepted = false;
  std::thread::id maker = std::this_thread::get_id();
};

struct Region {
  uint8_t *begin, *end;
  uint8_t* view = nullptr;  // where the CPU reaches it, if it is the GPU's
};

struct Request {
  Connection* connection;
  const Region* region;
  uint8_t* data;
  uint32_t bytes;  // a receive's capacity, until the size has come
  uint32_t wireSize = 0;
  size_t moved = 0, hash = 0;  // the size, and then the message

  bool done() const { return moved == sizeof wireSize + bytes; }
  size_t contents() const { return std::hash<std::string_view>()({reinterpret_cast<char*>(data), bytes}); }
};

// As on InfiniBand, a message leaves only once its receive has been posted: each receive sends a byte to say so.
struct Connection {
  int socket;
  bool sending;
  int calls = 0, credit = 0;
  bool broken = false, abandoned = false;
  uint32_t dice = 1;
  std::list<Region> regions;
  std::deque<Request> requests;
  std::vector<uint8_t> unflushed;  // the last message for the GPU

  bool dawdles() { return (dice = dice * 1664525 + 1013904223) >> 30 == 0; }

  size_t outcome(ssize_t result) {
    broken |= result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR);
    return std::max<ssize_t>(result, 0);
  }

  // Only inside calls, a slice at a time, and as late as it may.
  void progress() {
    constexpr size_t kSlice = 200'001;
    const auto request = std::ranges::find_if(requests, [](const Request& each) { return !each.done(); });
    if (request == requests.end() || broken) return;
    const bool inSize = request->moved < sizeof request->wireSize;
    uint8_t* const at = inSize ? reinterpret_cast<uint8_t*>(&request->wireSize) + request->moved
                               : request->data + (request->moved - sizeof request->wireSize);
    const size_t bytes = std::min(sizeof request->wireSize + (inSize ? 0 : request->bytes) - request->moved, kSlice);
    request->moved += outcome(sending ? send(socket, at, bytes, MSG_NOSIGNAL) : recv(socket, at, bytes, 0));
    if (sending || !inSize || request->moved < sizeof request->wireSize) return;
    require(request->wireSize <= request->bytes, "a message is larger than its receive");
    request->bytes = request->wireSize;
  }

  Result post(void* data, size_t bytes, void* handle, void** posted) {
    const auto* region = static_cast<Region*>(handle);
    auto* const first = static_cast<uint8_t*>(data);
    onThreadFor(Duty::kTransfer);
    require(!abandoned, "a transfer after an abort");
    require(std::ranges::any_of(regions, [&](const Region& each) { return &each == region; }), "an unknown mhandle");
    require(bytes == 0 || (first >= region->begin && first + bytes <= region->end), "a buffer outside its region");
    *posted = nullptr;
    progress();
    uint8_t signal = 0;
    if (sending && credit == 0) credit += static_cast<int>(outcome(recv(socket, &signal, 1, 0)));
    if (broken) return Result::kRemoteError;
    if (dawdles() || requests.size() == kMaxRequests || (sending && credit == 0)) return kOk;
    if (sending) --credit;
    if (!sending) send(socket, &signal, 1, MSG_NOSIGNAL);
    uint8_t* place = region->view ? region->view + (first - region->begin) : first;
    if (region->view && !sending) {
      unflushed.resize(bytes);
      place = unflushed.data();
    }
    Request& request = requests.emplace_back(Request{this, region, place, static_cast<uint32_t>(bytes)});
    if (sending) request.wireSize = request.bytes;
    if (sending) request.hash = request.contents();
    *posted = &request;
    return kOk;
  }
};

Connection& connectionAt(void* pointer, bool sending) {
  require(pointer && static_cast<Connection*>(pointer)->sending == sending, "the wrong kind of comm");
  return *static_cast<Connection*>(pointer);
}

sockaddr_in loopback(uint16_t port) { return {AF_INET, port, {htonl(INADDR_LOOPBACK)}}; }

int withoutDelay(int socket) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}

void requireDevice(int device) {
  require(contexts > 0, "a call before init");
  require(device >= 0 && device < kDevices, "an unknown device");
}

Result init(Logger given) {
  require(given, "no logger");
  logger = given;
  if (faulty("init") || is("NCCL_IB_DISABLE", "1")) {
    logger(LogLevel::kWarn, kSubsystemAll, __FILE__, __LINE__, "NET/strict: %d of %d NICs answer", 0, kDevices);
    return Result::kInternalError;
  }
  ++contexts;
  return kOk;
}

template <int kVersion>
Result getProperties(int device, Properties<kVersion>* properties) {
  requireDevice(device);
  const int gpuPointers = reachesGpuBy("") ? kDevicePointer | kDmaBufPointer : 0;
  *properties = {.name = device ? "strict1" : "strict0",
                 .guid = 0xC0FFEE00U + device,
                 .pointerSupport = faulty("gpu_only") ? kDevicePointer : kHostPointer | gpuPointers,
                 .megabits = 25'000,
                 .port = 1,
                 .latency = device ? 35.0F : 0,
                 .maxConnections = 65536,
                 .maxGroupedReceives = 1,
                 .members = typename Properties<kVersion>::Members{1, {device}},
                 .maxPointToPointBytes = size_t{1} << 30,
                 .maxCollectiveBytes = size_t{1} << 30,
                 .maxMultiRequests = 1,
                 .rail = int16_t{-1},
                 .plane = int16_t{-1}};
  return kOk;
}

Result listen(int device, void* published, void** listener) {
  requireDevice(device);
  onThreadFor(Duty::kSetUp);
  if (faulty("listen")) return Result::kSystemError;
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  auto* const raw = reinterpret_cast<sockaddr*>(&address);
  if (bind(socket, raw, size) != 0 || ::listen(socket, 1) != 0 || getsockname(socket, raw, &size) != 0) {
    return Result::kSystemError;
  }
  Handle handle{address.sin_port};
  for (size_t i = 0; i < handle.pattern.size(); ++i) handle.pattern[i] = handle.port + i;
  std::memcpy(published, &handle, sizeof handle);
  *listener = new Listener{socket};
  return kOk;
}

// The ABI cannot cancel a connect, so one that is abandoned stays ours, and is not the caller's leak.
void keepWhilePending(Connection* connection, bool pending) {
  static std::mutex mutex;
  static auto& kept = *new std::list<Connection*>;
  const std::lock_guard lock(mutex);
  kept.remove(connection);
  if (pending) kept.push_back(connection);
}

// It succeeds only once the other end has accepted.
Result connect(int device, void* published, void** connected) {
  requireDevice(device);
  onThreadFor(Duty::kSetUp);
  if (static std::atomic<bool> held; faulty("held_up") && !held.exchange(true)) {
    std::fputs("strict plugin: held up, as in a CUDA call\n", stderr);
    sleep(5);
  }
  Handle handle;
  std::memcpy(&handle, published, sizeof handle);
  for (size_t i = 0; i < handle.pattern.size(); ++i) {
    require(handle.pattern[i] == static_cast<uint8_t>(handle.port + i), "a handle that was cut or changed");
  }
  *connected = nullptr;
  if (!handle.pending) {
    handle.pending = new Connection{withoutDelay(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)), true};
    std::memcpy(published, &handle, sizeof handle);
    keepWhilePending(handle.pending, true);
  }
  Connection& connection = *handle.pending;
  if (++connection.calls < kSlowCalls) return kOk;
  if (const sockaddr_in address = loopback(handle.port); connection.calls == kSlowCalls) {
    connection.broken =
        ::connect(connection.socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
        errno != EINPROGRESS;
  }
  if (uint8_t welcome = 0; connection.outcome(recv(connection.socket, &welcome, 1, 0)) == 1) {
    keepWhilePending(&connection, false);
    *connected = &connection;
  }
  return connection.broken ? Result::kRemoteError : kOk;
}

Result accept(void* pointer, void** accepted, Unused) {
  auto& listener = *static_cast<Listener*>(pointer);
  require(!listener.accepted, "a second accept on a listener");
  require(!demands("one_caller") || listener.maker == std::this_thread::get_id(), "a listen on another thread");
  onThreadFor(Duty::kSetUp);
  *accepted = nullptr;
  if (++listener.calls < kSlowCalls) return kOk;
  const int socket = accept4(listener.socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (socket < 0) return errno == EAGAIN ? kOk : Result::kSystemError;
  listener.accepted = true;
  send(withoutDelay(socket), "", 1, MSG_NOSIGNAL);
  *accepted = new Connection{socket, false};
  return kOk;
}

Result registerGpuMemory(const char* way, void* connection, void* data, size_t bytes, void** region) {
  require(connection && reachesGpuBy(""), "memory that is not the host's, or no comm");
  onThreadFor(Duty::kSetUp);
  if (!reachesGpuBy(way)) return Result::kSystemError;
  const auto reach = reinterpret_cast<void* (*)(const void*, size_t)>(dlsym(RTLD_DEFAULT, "softgpu_dma_pointer"));
  auto *const first = static_cast<uint8_t*>(data), *const view = static_cast<uint8_t*>(reach(data, bytes));
  require(view && view != first, "memory that is not the GPU's");
  *region = &static_cast<Connection*>(connection)->regions.emplace_back(Region{first, first + bytes, view});
  return kOk;
}

Result regMrDmaBuf(void* connection, void* data, size_t bytes, int type, uint64_t offset, int file, void** region) {
  std::array<uint64_t, 2> range{};  // what softgpu's DMA-BUF holds
  require(type == kDevicePointer && pread(file, range.data(), sizeof range, 0) == sizeof range &&
              range[0] + offset == reinterpret_cast<uintptr_t>(data) && offset + bytes <= range[1],
          "a DMA-BUF of other memory");
  return registerGpuMemory("dmabuf", connection, data, bytes, region);
}

// Its request is one that has already moved all of its bytes.
Result iflush(void* pointer, int count, void** data, int* sizes, void** regions, void** request) {
  Connection& connection = connectionAt(pointer, false);
  const auto* const region = static_cast<Region*>(*regions);
  require(count == 1 && region->view && std::cmp_less_equal(*sizes, connection.unflushed.size()), "a needless flush");
  std::memcpy(region->view + (static_cast<uint8_t*>(*data) - region->begin), connection.unflushed.data(), *sizes);
  *request = &connection.requests.emplace_back(Request{&connection, region, nullptr, 0, 0, sizeof Request::wireSize});
  return kOk;
}

Result regMr(void* connection, void* data, size_t bytes, int type, void** region) {
  if (type == kDevicePointer) return registerGpuMemory("peermem", connection, data, bytes, region);
  require(connection && type == kHostPointer, "memory that is not the host's, or no comm");
  require(!demands("whole_pages") || reinterpret_cast<uintptr_t>(data) % getpagesize() == 0, "part of a page");
  onThreadFor(Duty::kSetUp);
  if (faulty("regMr")) return Result::kSystemError;
  auto* const first = static_cast<uint8_t*>(data);
  *region = &static_cast<Connection*>(connection)->regions.emplace_back(Region{first, first + bytes});
  return kOk;
}

Result deregMr(void* pointer, void* region) {
  auto& connection = *static_cast<Connection*>(pointer);
  connection.abandoned |= std::ranges::count(connection.requests, region, &Request::region) > 0;
  require(connection.regions.remove_if([&](const Region& each) { return &each == region; }) == 1, "an unknown mhandle");
  return kOk;
}

Result test(void* pointer, int* done, int* size) {
  const auto& request = *static_cast<Request*>(pointer);
  Connection& connection = *request.connection;
  require(!connection.abandoned, "a test after an abort");
  require(!connection.requests.empty() && &connection.requests.front() == &request, "a test of any but the oldest");
  *done = 0;
  if (connection.dawdles()) return kOk;
  connection.progress();
  if (!request.done()) return connection.broken ? Result::kRemoteError : kOk;
  require(!connection.sending || request.hash == request.contents(), "a send buffer changed before its send was done");
  *done = 1;
  if (size) *size = static_cast<int>(request.bytes);
  connection.requests.pop_front();
  return kOk;
}

template <bool kSending>
Result closeConnection(void* pointer) {
  const Connection& connection = connectionAt(pointer, kSending);
  require(connection.regions.empty(), "a close with memory still registered");
  require(!demands("clean_closes") || connection.requests.empty(), "a close with a request outstanding");
  // Unread bytes would turn the close into a reset, which drops what is still on its way.
  for (uint8_t signal = 0; kSending && recv(connection.socket, &signal, 1, 0) > 0;) continue;
  close(connection.socket);
  delete &connection;
  return kOk;
}

template <int kVersion>
constexpr NetTable<kVersion> makeTable() {
  NetTable<kVersion> table{.name = "strict",
                           .devices =
                               [](int* count) {
                                 *count = faulty("no_devices") ? 0 : kDevices;
                                 return kOk;
                               },
                           .getProperties = getProperties<kVersion>,
                           .accept = accept,
                           .regMr = regMr,
                           .regMrDmaBuf = regMrDmaBuf,
                           .deregMr = deregMr,
                           .iflush = iflush,
                           .test = test,
                           .closeSend = closeConnection<true>,
                           .closeRecv = closeConnection<false>,
                           .closeListen =
                               [](void* listener) {
                                 close(static_cast<Listener*>(listener)->socket);
                                 delete static_cast<Listener*>(listener);
                                 return kOk;
                               }};
  // The request is the last argument of each version.
  table.isend = [](void* connection, void* data, auto bytes, int, void* region, auto... rest) {
    return connectionAt(connection, true).post(data, bytes, region, std::get<sizeof...(rest) - 1>(std::tuple(rest...)));
  };
  table.irecv = [](void* connection, int count, void** data, auto* bytes, int*, void** regions, auto... rest) {
    require(count == 1, "a grouped receive");
    return connectionAt(connection, false)
        .post(*data, *bytes, *regions, std::get<sizeof...(rest) - 1>(std::tuple(rest...)));
  };
  if constexpr (kVersion >= 11) {
    table.init = [](void** context, uint64_t, Unused config, Logger given, Unused profiler) {
      require(config && profiler, "no configuration, or no profiler callback");
      *context = &contexts;
      return init(given);
    };
    table.listen = [](void* context, int device, void* handle, void** listener) {
      require(context == &contexts, "the wrong context");
      return listen(device, handle, listener);
    };
    table.connect = [](void* context, int device, void* handle, void** connection, Unused) {
      require(context == &contexts, "the wrong context");
      return connect(device, handle, connection);
    };
    table.finalize = [](void*) {
      require(--contexts >= 0, "a finalize with no init");
      return kOk;
    };
  } else {
    table.init = [](Logger given, auto...) { return init(given); };
    table.listen = listen;
    if constexpr (kVersion == 10) {
      table.connect = [](int device, Unused config, void* handle, void** connection, Unused) {
        require(config, "no configuration");
        return connect(device, handle, connection);
      };
    } else {
      table.connect = [](int device, void* handle, void** connection, Unused) {
        return connect(device, handle, connection);
      };
    }
  }
  return table;
}

}  // namespace
}  // namespace hushring::nccl

// Each library that is made from this file exports one of them.
extern "C" {
constinit auto ncclNetPlugin_v8 = hushring::nccl::makeTable<8>();
constinit auto ncclNetPlugin_v9 = hushring::nccl::makeTable<9>();
constinit auto ncclNetPlugin_v10 = hushring::nccl::makeTable<10>();
constinit auto ncclNetPlugin_v11 = hushring::nccl::makeTable<11>();
constinit auto ncclNetPlugin_v12 = hushring::nccl::makeTable<12>();
}
