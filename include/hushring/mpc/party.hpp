// Part of hushring/mpc.hpp: a party, its lanes, and one transfer on a lane.
#ifndef HUSHRING_MPC_PARTY_HPP_
#define HUSHRING_MPC_PARTY_HPP_

#include <exception>
#include <hushring/hushring.hpp>
#include <hushring/mpc/elements.hpp>

namespace hushring {
inline namespace v1 {
namespace mpc {

class Party;
namespace detail {
class Transfer;
}

// One pipeline stage's way to the same stage of every other party. Transfers wait for the work in its stream.
struct Lane {
  Party* party = nullptr;
  int stage = 0;
  cudaStream_t stream = nullptr;
};

// This process's end of the computation. Any thread may use it, and it outlives every transfer.
class Party {
 public:
  // Returns once all parties have joined. `gpus` has each stage's GPU, or -1 for host buffers only. Every party needs
  // the same number of stages. A null key file means HUSHRING_KEY_FILE or HUSHRING_KEY.
  Party(const std::string& partyFile, int number, const char* keyFile = nullptr, std::vector<int> gpus = {0})
      : gpus_(std::move(gpus)), copies_(gpus_.size()) {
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
  friend class detail::Transfer;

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
  std::vector<detail::Copies> copies_;  // each stage's
  std::vector<Comm> stages_;
  std::mutex mutex_;
  std::exception_ptr failure_;
};

namespace detail {

// At most one message under way. Between messages it holds nothing, and needs neither its party nor its stream.
class Transfer {
 public:
  Transfer() = default;
  Transfer(Transfer&& other) noexcept { swap(other); }
  Transfer& operator=(Transfer&& other) noexcept {
    Transfer(std::move(other)).swap(*this);
    return *this;
  }
  ~Transfer() {
    if (pending()) abandon(std::make_exception_ptr(std::logic_error("a transfer was never joined")));
  }

  bool pending() const noexcept { return state_ != State::kIdle; }
  bool receiving() const noexcept { return state_ == State::kReceiving; }
  int gpu() const { return lane_.party->gpu(lane_.stage); }
  // With a host buffer the C API takes null for no stream, though a copy in the default one may be filling it.
  cudaStream_t stream() const { return lane_.stream || gpu() < 0 ? lane_.stream : cudaStreamLegacy; }

  // `locate` returns the message's address. It is called once the arguments have passed, unless there are no bytes.
  template <class Locate>
  void send(Lane lane, int party, uint64_t bytes, Locate locate) {
    Comm& comm = admit(lane, party, bytes);
    orFail([&] { request_ = comm.isend(bytes ? locate() : nullptr, bytes, party, 0, stream()); });
    state_ = State::kSending;
  }
  template <class Locate>
  void receive(Lane lane, int party, uint64_t bytes, Locate locate) {
    Comm& comm = admit(lane, party, bytes);
    orFail([&] { request_ = comm.irecv(bytes ? locate() : nullptr, bytes, party, 0, stream()); });
    state_ = State::kReceiving;
  }

  // `deliver` is called if a message has come, and has as many bytes as its receive.
  template <class Deliver>
  void join(Deliver deliver) {
    if (!pending()) return;
    orFail([&] {
      const uint64_t received = request_.wait();
      if (receiving()) requireBytes(received, bytes_);
      if (receiving()) deliver();
      if (copy_.data) copies().putBack(copy_);
    });
    copy_ = {};
    state_ = State::kIdle;
  }

  // These two are for `locate`, and return the address of a packed copy.
  void* emptyCopy() {
    const OnGpu selected(gpu());
    copy_ = copies().take(bytes_, lane_.stream);
    return copy_.data;
  }
  template <class Iterator>
  const void* packedCopy(Iterator first, size_t count) {
    emptyCopy();
    const OnGpu selected(gpu());
    pack(first, count, copy_, lane_.stream, Flat<Iterator>());
    return copy_.data;
  }

  // For `deliver`.
  template <class Iterator>
  void unpackCopy(Iterator first, size_t count) {
    requireBytes(bytes_, count * sizeof(typename Range<Iterator>::Value));
    if (count == 0) return;
    const OnGpu selected(gpu());
    unpack(copy_, first, count, lane_.stream, Flat<Iterator>());
    checkCuda(cudaStreamSynchronize(lane_.stream), "unpacking a message");
  }

 private:
  enum class State { kIdle, kSending, kReceiving };

  static void requireBytes(uint64_t message, uint64_t buffer) {
    if (message == buffer) return;
    throw std::length_error("a message of " + std::to_string(message) + " bytes came for a buffer of " +
                            std::to_string(buffer));
  }

  Copies& copies() const { return lane_.party->copies_[lane_.stage]; }

  Comm& admit(Lane lane, int party, uint64_t bytes) {
    if (pending()) throw std::logic_error("the buffer is already in a transfer; join it first");
    if (!lane.party) throw std::logic_error("the buffer's lane is not set; get one from Party::lane");
    Comm& comm = lane.party->comm(lane.stage);
    if (party < 0 || party >= lane.party->parties()) {
      throw std::invalid_argument("there is no party " + std::to_string(party));
    }
    lane_ = lane;
    bytes_ = bytes;
    return comm;
  }

  template <class Body>
  void orFail(Body body) {
    try {
      body();
    } catch (...) {
      std::rethrow_exception(abandon(std::current_exception()));
    }
  }

  std::exception_ptr abandon(std::exception_ptr cause) noexcept {
    cause = lane_.party->fail(std::move(cause));  // after which the library no longer uses the copy
    Copies::discard(std::exchange(copy_, {}), lane_.stream);
    state_ = State::kIdle;
    return cause;
  }

  void swap(Transfer& other) noexcept {
    std::swap(lane_, other.lane_);
    std::swap(state_, other.state_);
    std::swap(bytes_, other.bytes_);
    std::swap(copy_, other.copy_);
    std::swap(request_, other.request_);
  }

  Lane lane_;
  State state_ = State::kIdle;
  uint64_t bytes_ = 0;
  Copy copy_;
  Request request_;
};

}  // namespace detail
}  // namespace mpc
}  // namespace v1
}  // namespace hushring

#endif
