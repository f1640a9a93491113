#include "plugin/collnet/inner_collnet.h"

#include <dlfcn.h>

#include "base/counters.h"
#include "base/log.h"
#include "nccl/variables.h"
#include "plugin/boundary.h"

namespace hushring::plugin {
namespace {

using nccl::Result;
using InnerHandle = std::array<uint8_t, nccl::kHandleBytes>;

constexpr int kOldestAbi = 6, kNewestAbi = 12;
constexpr int kSum = static_cast<int>(ReduceOp::kSum);

void check(Result result, const char* call) {
  if (result == Result::kSuccess) return;
  throw Error(Error::kSystem, "the inner CollNet's ", call, " returned ", static_cast<int>(result));
}

// The library's table, of whichever version, in the form of the newest.
struct Table {
  std::function<Result(void** context, uint64_t commId)> init;
  std::function<Result(void* context, int device, void* handle, void** listener)> listen;
  std::function<Result(void* group, void* data, size_t bytes, int pointerType, void** region)> regMr;
  std::function<Result(void*, void*, void*, size_t count, int type, int op, void*, void*, void** request)> iallreduce;
  nccl::CollNetTable<kNewestAbi> rest{};
};

template <int kVersion>
Table adapt(const nccl::CollNetTable<kVersion>& theirs) {
  Table table{.regMr = theirs.regMr,
              .iallreduce = theirs.iallreduce,
              .rest = {.name = theirs.name,
                       .devices = theirs.devices,
                       .connect = theirs.connect,
                       .reduceSupport = theirs.reduceSupport,
                       .deregMr = theirs.deregMr,
                       .test = theirs.test,
                       .closeColl = theirs.closeColl,
                       .closeListen = theirs.closeListen}};
  if constexpr (kVersion >= 11) {
    table.init = [&](void** context, uint64_t commId) { return theirs.init(context, commId, currentLogger()); };
    table.listen = theirs.listen;
    table.rest.finalize = theirs.finalize;
  } else {
    table.init = [&](void**, uint64_t) {
      static const Result once = theirs.init(currentLogger());
      return once;
    };
    table.listen = [&](void*, int device, void* handle, void** out) { return theirs.listen(device, handle, out); };
  }
  return table;
}

template <int kVersion>
Table newestTable(void* library, const std::string& path) {
  if (const void* found = dlsym(library, concat("ncclCollNetPlugin_v", kVersion).c_str())) {
    return adapt(*static_cast<const nccl::CollNetTable<kVersion>*>(found));
  }
  if constexpr (kVersion > kOldestAbi) return newestTable<kVersion - 1>(library, path);
  throw Error(Error::kUsage, "HUSHRING_INNER_COLLNET is ", printable(path), ", which has no CollNet table of ABI ",
              kOldestAbi, " to ", kNewestAbi);
}

// Never unloaded, since it may have threads.
Table load(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Error(Error::kUsage, "cannot load HUSHRING_INNER_COLLNET: ", dlerror());
  Table table = newestTable<kNewestAbi>(library, path);
  if (!table.rest.name || table.rest.name == std::string_view(nccl::kNetworkName)) {
    throw Error(Error::kUsage, "HUSHRING_INNER_COLLNET must be another vendor's plugin, and is ", printable(path));
  }
  return table;
}

// A contribution is an allreduce in place, so when it ends its total is already where the schedule wants it.
class InnerGroup final : public Reducer {
 public:
  explicit InnerGroup(const std::string& library) : table_(load(library)) {}
  ~InnerGroup() override { abort(); }

  const char* name() const { return table_.rest.name; }

  InnerHandle listen(uint64_t commId, int device) {
    check(table_.init(&context_, commId), "init");
    initialised_ = true;
    int devices = 0;
    check(table_.rest.devices(&devices), "devices");
    if (devices < 1) throw Error(Error::kSystem, "the inner CollNet has no device");
    InnerHandle handle{};
    check(table_.listen(context_, device % devices, handle.data(), &listener_), "listen");
    return handle;
  }

  void connect(std::vector<InnerHandle>& handles, uint32_t rank, Bytes pool) {
    std::vector<void*> pointers(handles.size());
    std::ranges::transform(handles, pointers.begin(), [](InnerHandle& handle) { return handle.data(); });
    check(table_.rest.connect(pointers.data(), static_cast<int>(pointers.size()), static_cast<int>(rank), listener_,
                              &group_),
          "connect");
    table_.rest.closeListen(std::exchange(listener_, nullptr));
    for (const DataType type : {DataType::kUint32, DataType::kUint64}) {
      int supported = 0;
      check(table_.rest.reduceSupport(static_cast<int>(type), kSum, &supported), "reduceSupport");
      if (!supported) throw Error(Error::kUsage, "the inner CollNet cannot add ", nameOf(type));
    }
    check(table_.regMr(group_, pool.data(), pool.size(), nccl::kHostPointer, &region_), "regMr");
    registered_ = true;
  }

  bool post(Direction direction, const Message& message) override {
    if (direction == kTotal) {
      if (claimed_ == finished_ || calls_[claimed_].data != message.data) {
        throw Error(Error::kInternal, "a total of the inner CollNet is wanted where it does not lie");
      }
      ++claimed_;
      return true;
    }
    if (calls_.full()) return false;
    void* request = nullptr;
    check(table_.iallreduce(group_, message.data, message.data, message.bytes / sizeOf(message.type),
                            static_cast<int>(message.type), kSum, region_, region_, &request),
          "iallreduce");
    if (request) calls_.push() = {message.data, message.bytes, request};
    return request != nullptr;
  }

  std::optional<uint64_t> poll(Direction direction) override {
    if (direction == kTotal) {
      if (claimed_ == 0) return std::nullopt;
      const uint64_t bytes = calls_[0].bytes;
      calls_.pop();
      --claimed_;
      --finished_;
      return bytes;
    }
    int done = 0, size = 0;
    if (finished_ < calls_.size()) check(table_.rest.test(calls_[finished_].request, &done, &size), "test");
    if (!done) return std::nullopt;
    count(Counter::kWireBytesSent, calls_[finished_].bytes);
    count(Counter::kWireBytesReceived, calls_[finished_].bytes);
    return calls_[finished_++].bytes;
  }

  // The ABI cannot cancel a call, so this closes the group, as NCCL's own abort does.
  void abort() noexcept override {
    if (std::exchange(registered_, false)) table_.rest.deregMr(group_, region_);
    if (group_) table_.rest.closeColl(std::exchange(group_, nullptr));
    if (listener_) table_.rest.closeListen(std::exchange(listener_, nullptr));
    if (std::exchange(initialised_, false) && table_.rest.finalize) table_.rest.finalize(context_);
  }

 private:
  struct Allreduce {
    uint8_t* data;
    uint64_t bytes;
    void* request;
  };

  const Table table_;
  void *context_ = nullptr, *listener_ = nullptr, *group_ = nullptr, *region_ = nullptr;
  bool initialised_ = false, registered_ = false;
  Ring<Allreduce, 8> calls_;           // as many as NCCL has in flight for a group of channels
  size_t finished_ = 0, claimed_ = 0;  // calls that have ended, and calls whose total has been asked for
};

std::vector<InnerHandle> gather(Communicator& communicator, const InnerHandle& own) {
  std::vector<InnerHandle> handles(communicator.ranks());
  Operation operation;
  operation.buffers = {own.data(), handles[0].data()};
  operation.program = communicator.planner().prepare(
      {{.collective = Collective::kAllgather, .counts = std::vector<uint64_t>(handles.size(), own.size())}},
      operation.buffers);
  communicator.run(operation);
  if (operation.error) throw Error(*operation.error);
  return handles;
}

}  // namespace

void joinInnerCollNet(Communicator& communicator, const std::string& library, uint64_t commId, int device) {
  auto group = std::make_shared<InnerGroup>(library);
  std::vector<InnerHandle> handles = gather(communicator, group->listen(commId, device));
  communicator.attach([&](Bytes pool) {
    group->connect(handles, communicator.rank(), pool);
    return group;
  });
  logInfo("masked codewords are added by the inner CollNet ", printable(group->name()));
}

}  // namespace hushring::plugin
