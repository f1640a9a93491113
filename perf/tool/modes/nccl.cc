#include <dlfcn.h>

#include "nccl/job_environment.h"
#include "nccl/sockets.h"
#include "nccl/variables.h"
#include "tool/buffer.h"
#include "tool/mode.h"

namespace hushring::perf {
namespace {

// The few calls that we make, which are the same in every NCCL 2. It is loaded late, so the other modes need none.
class Nccl {
 public:
  using Id = std::array<char, 128>;
  using Comm = void*;

  template <class... Parameters>
  struct Function {
    const char* name;
  };
  static constexpr Function<Id*> kGetUniqueId{"ncclGetUniqueId"};
  static constexpr Function<Comm*, int, Id, int> kCommInitRank{"ncclCommInitRank"};
  static constexpr Function<Comm, int*> kCommGetAsyncError{"ncclCommGetAsyncError"};
  static constexpr Function<Comm> kCommDestroy{"ncclCommDestroy"}, kCommAbort{"ncclCommAbort"};
  static constexpr Function<> kGroupStart{"ncclGroupStart"}, kGroupEnd{"ncclGroupEnd"};
  static constexpr Function<void*, void*, size_t, int, int, Comm, cudaStream_t> kAllReduce{"ncclAllReduce"};
  static constexpr Function<void*, size_t, int, int, Comm, cudaStream_t> kSend{"ncclSend"}, kRecv{"ncclRecv"};

  explicit Nccl(const std::string& path) : library_(dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL)) {
    if (!library_) throw Error(Error::kUsage, "cannot load NCCL (see --nccl): ", dlerror());
  }

  template <class... Parameters>
  void call(Function<Parameters...> function, std::type_identity_t<Parameters>... arguments) {
    check(reinterpret_cast<int (*)(Parameters...)>(find(function.name))(arguments...), function.name);
  }

  void check(int result, const char* what) {
    if (result == 0) return;
    throw Error(Error::kRemote, what, ": ", reinterpret_cast<const char* (*)(int)>(find("ncclGetErrorString"))(result));
  }

 private:
  void* find(const char* name) {
    void*& address = found_[name];
    if (!address) address = dlsym(library_, name);
    if (!address) throw Error(Error::kUsage, "not NCCL 2: ", dlerror());
    return address;
  }

  void* library_;
  std::map<const char*, void*> found_;
};

// An NCCL before 2.28.7 does not load the environment plugin that would do this.
void guardNccl() {
  void* const library = dlopen(guard::kLibraryFile, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  void* const start = library ? dlsym(library, "hushring_guard_start") : nullptr;
  if (!start) throw Error(Error::kUsage, "cannot start the guard");
  reinterpret_cast<void (*)(int)>(start)(guard::kNcclOnly);
}

// Both networks get the same variables, so that neither has a way around the sockets.
void chooseNetwork(bool encrypted) {
  for (const nccl::NcclVariable& variable : nccl::ncclVariables()) setenv(variable.name, variable.value.c_str(), 1);
  setenv("NCCL_DEBUG", "WARN", 0);
  setenv("NCCL_DEBUG_FILE", "/dev/stderr", 0);  // standard output is the table's
  if (encrypted) {
    // These load the libraries beside this program, which are then found by their names.
    for (const nccl::Assignment& each : nccl::guardAssignments()) setenv(each.name.c_str(), each.value.c_str(), 1);
    if (settings().guard) guardNccl();
    if (!nccl::hearWanted()) return;
    for (const auto& variable : nccl::collNetVariables()) setenv(variable.name, variable.value.c_str(), 1);
  } else {
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_NET_PLUGIN", "none", 1);
    setenv("HUSHRING_GUARD", "off", 1);  // under `hushring run` it would refuse another network
  }
}

class Collective final : public Benchmark {
 public:
  Collective(const Options& options, World& world)
      : reduces_(options.collective == "allreduce"),
        rank_(world.rank()),
        next_((rank_ + 1) % world.size()),
        previous_((rank_ + world.size() - 1) % world.size()),
        nccl_(options.ncclLibrary),
        input_(options.maxBytes, true),
        output_(options.maxBytes, true) {
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    stream_.reset(stream);
    Nccl::Id id{};
    if (rank_ == 0) nccl_.call(Nccl::kGetUniqueId, &id);
    nccl_.call(Nccl::kCommInitRank, &comm_, world.size(), world.ranks.allGather(id)[0], rank_);
  }

  ~Collective() override {
    try {
      nccl_.call(std::uncaught_exceptions() ? Nccl::kCommAbort : Nccl::kCommDestroy, comm_);
    } catch (...) {
      reportFailure(rank_);
    }
  }

  void prepare(const Trial& trial) override {
    output_.produce(trial.bytes(), [](Bytes bytes) { std::ranges::fill(bytes, kPoison); });
    source(trial).produce(trial.bytes(), [&](Bytes bytes) { trial.values.fill(bytes, rank_); });
  }

  void run(const Trial& trial, unsigned iterations) override {
    const int type = trial.values.type.ncclNumber;
    for (unsigned i = 0; i < iterations; ++i) {
      if (reduces_) {
        nccl_.call(Nccl::kAllReduce, source(trial).data(), output_.data(), trial.count, type,
                   trial.values.reduction.kind, comm_, stream_.get());
        continue;
      }
      nccl_.call(Nccl::kGroupStart);
      nccl_.call(Nccl::kSend, input_.data(), trial.count, type, next_, comm_, stream_.get());
      nccl_.call(Nccl::kRecv, output_.data(), trial.count, type, previous_, comm_, stream_.get());
      nccl_.call(Nccl::kGroupEnd);
    }
    // Not cudaStreamSynchronize: after a network error the kernel never ends.
    cudaError_t status = cudaErrorNotReady;
    for (; (status = cudaStreamQuery(stream_.get())) == cudaErrorNotReady; sched_yield()) {
      int error = 0;
      nccl_.call(Nccl::kCommGetAsyncError, comm_, &error);
      nccl_.check(error, "NCCL's network");
    }
    checkCuda(status, "NCCL's kernel");
  }

  uint64_t countWrong(const Trial& trial) override {
    const ConstBytes result = output_.contents(trial.bytes());
    return reduces_ ? trial.values.wrongInReduction(result) : trial.values.wrongInCopy(result, previous_);
  }

 private:
  Buffer& source(const Trial& trial) { return trial.inPlace ? output_ : input_; }

  const bool reduces_;
  const unsigned rank_, next_, previous_;
  Nccl nccl_;
  Buffer input_, output_;
  CudaStream stream_;
  Nccl::Comm comm_ = nullptr;
};

}  // namespace

Plan planNccl(const Options& options, World& world) {
  const bool reduces = options.collective == "allreduce";
  Plan plan{.note = options.collective + " on device buffers; only traffic between nodes takes the network",
            .reduces = reduces,
            .hasInPlace = reduces,
            .busFactor = reduces ? 2.0 * (world.size() - 1) / world.size() : 1,
            .apart = true};
  for (const bool encrypted : {false, true}) {
    if (options.network == (encrypted ? "socket" : "hushring")) continue;
    plan.contenders.push_back({encrypted ? "hushring" : "Socket (in clear)", [&options, &world, encrypted] {
                                 const Nccl loaded(options.ncclLibrary);  // before the guard, which might miss it later
                                 chooseNetwork(encrypted);
                                 world.selectGpu();
                                 return std::make_unique<Collective>(options, world);
                               }});
  }
  return plan;
}

}  // namespace hushring::perf
