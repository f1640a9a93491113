// transmit(party), receive(party) and join() on GPU buffers, for MPC frameworks. docs/guide/mpc.md is the guide.
// C++14, header only. Ranges that are not contiguous need nvcc. Include Thrust first, if you use it.
#ifndef HUSHRING_MPC_HPP_
#define HUSHRING_MPC_HPP_

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <hushring/hushring.hpp>
#include <mutex>
#include <string>
#include <type_traits>
#include <vector>

#ifdef THRUST_VERSION
#include <thrust/device_ptr.h>
#include <thrust/type_traits/is_contiguous_iterator.h>
#endif

namespace hushring {
inline namespace v1 {
namespace mpc {

class Party;

// One pipeline stage's way to the same stage of every other party. Transfers wait for the work in its stream.
struct Lane {
  Party* party = nullptr;
  int stage = 0;
  cudaStream_t stream = nullptr;
};

// Whether every bit of a T is known to belong to a member. Otherwise its padding, which may hold whatever was in that
// memory before, is sent as zeros. Finding it takes GCC 11; with other compilers, specialise this for a type without
// any.
template <class T>
struct Unpadded : std::integral_constant<bool, __has_unique_object_representations(T) ||
                                                   std::is_same<T, float>::value || std::is_same<T, double>::value> {};

// This process's end of the computation. Any thread may use it, and it outlives every transfer.
class Party {
 public:
  // Returns once all parties have joined. `gpus` has each stage's GPU, or -1 for host buffers only. Every party needs
  // the same number of stages. A null key file means HUSHRING_KEY_FILE or HUSHRING_KEY.
  Party(const std::string& partyFile, int number, const char* keyFile = nullptr, std::vector<int> gpus = {0})
      : gpus_(std::move(gpus)) {
    if (gpus_.empty()) throw std::invalid_argument("a party needs at least one stage");
    // A communicator serves one GPU, and parties need not place their stages alike.
    for (const int gpu : gpus_) {
      const std::string name = "mpc stage " + std::to_string(stages_.size());
      hushring_config config = HUSHRING_CONFIG_INIT;
      config.rank = number;
      config.device = gpu;
      config.name = name.c_str();
      config.creation = 0;  // so that a party may retry alone
      config.key_file = keyFile;
      config.party_file = partyFile.c_str();
      stages_.emplace_back(config);
      if (stages_.size() == 1) requireEqualStages();
    }
  }

  int number() const noexcept { return stages_[0].rank(); }
  int parties() const noexcept { return stages_[0].size(); }
  int stages() const noexcept { return static_cast<int>(gpus_.size()); }
  int gpu(int stage) const { return gpus_[checked(stage)]; }
  Lane lane(int stage = 0, cudaStream_t stream = nullptr) { return {this, checked(stage), stream}; }
  // For barriers and the rest of the C API. Buffers use its lane 0.
  Comm& comm(int stage = 0) { return stages_[checked(stage)]; }

  // Ends the transfers of every stage, here and at the other parties. Returns the first cause that it was ever given.
  std::exception_ptr fail(std::exception_ptr cause) noexcept {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!failure_) failure_ = std::move(cause);
    for (Comm& stage : stages_) hushring_comm_abort(stage.get());
    return failure_;
  }

 private:
  int checked(int stage) const {
    if (stage >= 0 && stage < stages()) return stage;
    throw std::invalid_argument("there is no stage " + std::to_string(stage) + " among " + std::to_string(stages()));
  }

  void requireEqualStages() {
    const int own = stages();
    std::vector<int> all(parties());
    comm().allgather(&own, all.data(), 1, HUSHRING_INT32);
    for (int other = 0; other < parties(); ++other) {
      if (all[other] == own) continue;
      throw std::invalid_argument("this party has " + std::to_string(own) + " stages, and party " +
                                  std::to_string(other) + " has " + std::to_string(all[other]));
    }
  }

  std::vector<int> gpus_;
  std::vector<Comm> stages_;
  std::mutex mutex_;
  std::exception_ptr failure_;
};

// Every stride-th element of GPU memory, for use as a Buffer's iterator.
template <class T>
struct Strided {
  using value_type = std::remove_const_t<T>;

  __host__ __device__ T& operator[](size_t index) const { return first[static_cast<ptrdiff_t>(index) * stride]; }

  T* first = nullptr;
  ptrdiff_t stride = 1;
};

namespace detail {

inline void checkCuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

class OnGpu {
 public:
  explicit OnGpu(int gpu) {
    checkCuda(cudaGetDevice(&previous_), "cudaGetDevice");
    checkCuda(cudaSetDevice(gpu), "selecting the stage's GPU, to copy a buffer's elements");
  }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() { cudaSetDevice(previous_); }

 private:
  int previous_ = 0;
};

template <class Iterator>
struct Range {
  using Value = std::remove_const_t<typename Iterator::value_type>;
#ifdef THRUST_VERSION
  using Contiguous = std::integral_constant<bool, thrust::is_contiguous_iterator<Iterator>::value>;
  static auto address(Iterator first) { return thrust::raw_pointer_cast(&*first); }
#else
  using Contiguous = std::false_type;
#endif
};

template <class T>
struct Range<T*> {
  using Value = std::remove_const_t<T>;
  using Contiguous = std::true_type;
  static T* address(T* first) { return first; }
};

// Consecutive bytes of an element, and which bits of each are not padding.
struct Gap {
  size_t offset, bytes;
  unsigned char kept;
};

template <class T>
std::vector<Gap> findGaps(std::true_type /*unpadded*/) {
  return {};
}

template <class T>
std::vector<Gap> findGaps(std::false_type /*unpadded*/) {
  alignas(T) static unsigned char kept[sizeof(T)];
  std::memset(kept, 0xff, sizeof kept);
#if defined(__GNUC__) && __GNUC__ >= 11 && !defined(__clang__)
  __builtin_clear_padding(reinterpret_cast<T*>(kept));
#else
  static_assert(sizeof(T) == 0, "this compiler cannot find a type's padding: see hushring::mpc::Unpadded");
#endif
  std::vector<Gap> gaps;
  for (size_t at = 0, end = 0; at < sizeof kept; at = end) {
    while (end < sizeof kept && kept[end] == kept[at]) ++end;
    if (kept[at] != 0xff) gaps.push_back({at, end - at, kept[at]});
  }
  return gaps;
}

template <class T>
const std::vector<Gap>& gapsOf() {
  static const std::vector<Gap> gaps = findGaps<T>(Unpadded<T>());
  return gaps;
}

template <class T>
__host__ __device__ void clearGap(void* elements, size_t index, Gap gap) {
  unsigned char* const bytes = static_cast<unsigned char*>(elements) + index * sizeof(T) + gap.offset;
  for (size_t i = 0; i < gap.bytes; ++i) bytes[i] &= gap.kept;
}

#ifdef __CUDACC__
template <class T>
__global__ void clearKernel(T* elements, Gap gap, size_t count) {
  const size_t threads = size_t{gridDim.x} * blockDim.x;
  for (size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) clearGap<T>(elements, i, gap);
}

template <class From, class To>
__global__ void copyKernel(From from, To to, size_t count) {
  const size_t threads = size_t{gridDim.x} * blockDim.x;
  for (size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) to[i] = from[i];
}

template <class First, class Second>
void launch(void (*kernel)(First, Second, size_t), First first, Second second, size_t count, const Lane& lane) {
  constexpr size_t kThreads = 256, kMostBlocks = 4096;
  const OnGpu selected(lane.party->gpu(lane.stage));
  const auto blocks = static_cast<unsigned>(std::min(count / kThreads + 1, kMostBlocks));
  kernel<<<blocks, kThreads, 0, lane.stream>>>(first, second, count);
  checkCuda(cudaGetLastError(), "copying a range that is not contiguous");
}

template <class From, class To>
void copy(From from, To to, size_t count, const Lane& lane) {
  launch(copyKernel<From, To>, from, to, count, lane);
}

template <class T>
void clearPadding(T* elements, size_t count, const Lane& lane) {
  for (const Gap& gap : gapsOf<T>()) launch(clearKernel<T>, elements, gap, count, lane);
}
#else
template <class From, class To>
void copy(From, To, size_t, const Lane&) {
  static_assert(sizeof(From) == 0, "a range that is not contiguous needs a kernel: compile this file with nvcc");
}

template <class T>
void clearPadding(T*, size_t, const Lane&);
#endif

}  // namespace detail

// `count` elements that someone else owns, with at most one transfer under way. From transmit or receive until join
// they belong to the transfer. The iterator is a pointer, a Strided, or anything that a kernel can index, as Thrust's.
// A transfer that fails, or that is never joined, fails the whole party.
template <class Iterator>
class Buffer {
 public:
  Buffer(Lane lane, Iterator first, size_t count) : lane_(lane), first_(first), count_(count) {}
  Buffer(Buffer&& other) noexcept
      : lane_(other.lane_),
        first_(other.first_),
        count_(other.count_),
        packed_(std::exchange(other.packed_, nullptr)),
        cleared_(std::move(other.cleared_)),
        finish_(std::exchange(other.finish_, nullptr)),
        request_(std::move(other.request_)) {}
  ~Buffer() {
    if (pending()) lane_.party->fail(std::make_exception_ptr(std::logic_error("a transfer was never joined")));
    if (packed_) cudaFreeAsync(packed_, lane_.stream);
  }

  // These return at once. Between two parties, a lane's transmits pair up with its receives in the order of the calls.
  void transmit(int party) {
    begin(party, &Buffer::finishSend,
          [&](Comm& comm) { return comm.isend(count_ ? source(Contiguous()) : nullptr, bytes(), party, 0, stream()); });
  }
  void receive(int party) {
    begin(party, &Buffer::finishReceive,
          [&](Comm& comm) { return comm.irecv(count_ ? target(Contiguous()) : nullptr, bytes(), party, 0, stream()); });
  }

  // Waits for the transfer, if there is one. Any stream may then use the elements.
  void join() {
    if (pending()) orFail([&] { (this->*std::exchange(finish_, nullptr))(); });
  }
  bool pending() const noexcept { return finish_ != nullptr; }

 private:
  using Range = detail::Range<Iterator>;
  using Value = typename Range::Value;
  using Contiguous = typename Range::Contiguous;
  // Not a flag, so that a range that is only transmitted need not be writable.
  using Finish = void (Buffer::*)();
  static_assert(std::is_trivially_copyable<Value>::value, "elements travel as bytes");

  uint64_t bytes() const { return count_ * sizeof(Value); }

  // With a host buffer the C API takes null for no stream, though a copy in the default one may be filling it.
  cudaStream_t stream() const {
    return lane_.stream || lane_.party->gpu(lane_.stage) < 0 ? lane_.stream : cudaStreamLegacy;
  }

  template <class Body>
  void orFail(Body body) {
    try {
      body();
    } catch (...) {
      std::rethrow_exception(lane_.party->fail(std::current_exception()));
    }
  }

  template <class Start>
  void begin(int party, Finish finish, Start start) {
    if (pending()) throw std::logic_error("the buffer is already in a transfer; join it first");
    if (!lane_.party) throw std::logic_error("the buffer's lane is not set; get one from Party::lane");
    Comm& comm = lane_.party->comm(lane_.stage);
    if (party < 0 || party >= lane_.party->parties()) {
      throw std::invalid_argument("there is no party " + std::to_string(party));
    }
    orFail([&] { request_ = start(comm); });
    finish_ = finish;
  }

  void finishSend() { request_.wait(); }
  void finishReceive() {
    const uint64_t received = request_.wait();
    if (received != bytes()) {
      throw std::length_error("a message of " + std::to_string(received) + " bytes came for a buffer of " +
                              std::to_string(bytes()));
    }
    if (count_) unpack(Contiguous());
  }

  // The caller's padding is not ours to clear, so such elements pass through a copy. It is on the host, where clearing
  // needs no kernel.
  const void* source(std::true_type) {
    const void* const elements = Range::address(first_);
    if (!elements || detail::gapsOf<Value>().empty()) return elements;
    cleared_.resize(bytes());
    download(elements);
    for (const detail::Gap& gap : detail::gapsOf<Value>()) {
      for (size_t i = 0; i < count_; ++i) detail::clearGap<Value>(cleared_.data(), i, gap);
    }
    return cleared_.data();
  }
  void download(const void* elements) {
    const int gpu = lane_.party->gpu(lane_.stage);
    if (gpu < 0) {
      cudaPointerAttributes memory{};
      if (cudaPointerGetAttributes(&memory, elements) != cudaSuccess) cudaGetLastError();  // there may be no driver
      if (memory.type == cudaMemoryTypeDevice)
        throw std::invalid_argument("a buffer is on a GPU, and its stage has none");
      std::memcpy(cleared_.data(), elements, bytes());
      return;
    }
    const detail::OnGpu selected(gpu);
    detail::checkCuda(cudaStreamSynchronize(stream()), "waiting for elements with padding");
    detail::checkCuda(cudaMemcpyAsync(cleared_.data(), elements, bytes(), cudaMemcpyDefault, stream()),
                      "copying elements with padding");
    detail::checkCuda(cudaStreamSynchronize(stream()), "copying elements with padding");
  }
  void* target(std::true_type) { return Range::address(first_); }
  void unpack(std::true_type) {}

  // Other ranges pass through a packed copy on the GPU.
  const void* source(std::false_type) {
    detail::copy(first_, target(std::false_type()), count_, lane_);
    detail::clearPadding(packed_, count_, lane_);
    return packed_;
  }
  Value* target(std::false_type) {
    if (!packed_) {
      const detail::OnGpu selected(lane_.party->gpu(lane_.stage));
      void* memory = nullptr;
      detail::checkCuda(cudaMallocAsync(&memory, bytes(), lane_.stream), "allocating a packed copy");
      packed_ = static_cast<Value*>(memory);
    }
    return packed_;
  }
  void unpack(std::false_type) {
    detail::copy(packed_, first_, count_, lane_);
    const detail::OnGpu selected(lane_.party->gpu(lane_.stage));
    detail::checkCuda(cudaStreamSynchronize(lane_.stream), "unpacking a message");
  }

  Lane lane_;
  Iterator first_;
  size_t count_;
  Value* packed_ = nullptr;
  std::vector<unsigned char> cleared_;
  Finish finish_ = nullptr;
  Request request_;
};

template <class Iterator>
Buffer<Iterator> buffer(Lane lane, Iterator first, size_t count) {
  return {lane, first, count};
}

template <class T>
Buffer<Strided<T>> buffer(Lane lane, T* first, size_t count, ptrdiff_t stride) {
  return {lane, {first, stride}, count};
}

}  // namespace mpc
}  // namespace v1
}  // namespace hushring

#endif
