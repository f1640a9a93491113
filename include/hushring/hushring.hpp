// Owners for the C API's handles, and its errors as exceptions. C++14, header only. hushring.h describes the calls.
#ifndef HUSHRING_HUSHRING_HPP_
#define HUSHRING_HUSHRING_HPP_

#include <hushring/hushring.h>

#include <memory>
#include <stdexcept>
#include <utility>

namespace hushring {
// Keeps these names' symbols apart from the library's own.
inline namespace v1 {

class Failure : public std::runtime_error {
 public:
  explicit Failure(hushring_status status) : std::runtime_error(hushring_last_error()), status_(status) {}
  hushring_status status() const noexcept { return status_; }

 private:
  hushring_status status_;
};

inline void check(hushring_status status) {
  if (status != HUSHRING_SUCCESS) throw Failure(status);
}

// Its destructor waits for the operation, since the buffers are likely to go next.
class Request {
 public:
  Request() = default;
  Request(Request&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)), bytes_(other.bytes_) {}
  Request& operator=(Request other) noexcept {
    std::swap(handle_, other.handle_);
    bytes_ = other.bytes_;
    return *this;
  }
  ~Request() {
    hushring_wait(&handle_, nullptr);
    hushring_request_free(&handle_);
  }

  bool test() {
    int done = 1;
    if (handle_) check(hushring_test(&handle_, &done, &bytes_));
    return done != 0;
  }
  // Returns a message's size.
  uint64_t wait() {
    if (handle_) check(hushring_wait(&handle_, &bytes_));
    return bytes_;
  }
  // For a persistent request.
  void start(hushring_stream stream = nullptr) { check(hushring_start(handle_, stream)); }

 private:
  friend class Comm;

  hushring_request* handle_ = nullptr;
  uint64_t bytes_ = 0;
};

class Comm {
 public:
  explicit Comm(const hushring_config& config = HUSHRING_CONFIG_INIT) {
    hushring_comm* comm = nullptr;
    check(hushring_comm_create(&config, &comm));
    handle_.reset(comm);
  }

  hushring_comm* get() const noexcept { return handle_.get(); }
  int rank() const noexcept { return hushring_comm_rank(get()); }
  int size() const noexcept { return hushring_comm_size(get()); }
  int nodes() const noexcept { return hushring_comm_nodes(get()); }
  int nodeOf(int other) const noexcept { return hushring_comm_node_of(get(), other); }
  void setAlgorithm(const char* algorithm) { check(hushring_comm_set_algorithm(get(), algorithm)); }
  void setMasking(hushring_masking masking, int parameter = 0) {
    check(hushring_comm_set_masking(get(), masking, parameter));
  }
  void abort() { check(hushring_comm_abort(get())); }

  void send(const void* data, uint64_t bytes, int peer, int lane = 0, hushring_stream stream = nullptr) {
    check(hushring_send(get(), data, bytes, peer, lane, stream));
  }
  Request isend(const void* data, uint64_t bytes, int peer, int lane = 0, hushring_stream stream = nullptr) {
    return begin(hushring_isend, data, bytes, peer, lane, stream);
  }

  uint64_t recv(void* data, uint64_t capacity, int peer, int lane = 0, hushring_stream stream = nullptr) {
    uint64_t bytes = 0;
    check(hushring_recv(get(), data, capacity, peer, lane, stream, &bytes));
    return bytes;
  }
  Request irecv(void* data, uint64_t capacity, int peer, int lane = 0, hushring_stream stream = nullptr) {
    return begin(hushring_irecv, data, capacity, peer, lane, stream);
  }

  Request isendTagged(const void* data, uint64_t bytes, int peer, uint64_t tag, int lane = 0,
                      hushring_stream stream = nullptr) {
    return begin(hushring_isend_tagged, data, bytes, peer, lane, tag, stream);
  }
  Request irecvTagged(void* data, uint64_t capacity, int peer, uint64_t tag, int* source = nullptr, int lane = 0,
                      hushring_stream stream = nullptr) {
    return begin(hushring_irecv_tagged, data, capacity, peer, lane, tag, source, stream);
  }

  void allreduce(const void* input, void* output, uint64_t count, hushring_type type, hushring_op op,
                 hushring_stream stream = nullptr) {
    check(hushring_allreduce(get(), input, output, count, type, op, stream));
  }
  Request iallreduce(const void* input, void* output, uint64_t count, hushring_type type, hushring_op op,
                     hushring_stream stream = nullptr) {
    return begin(hushring_iallreduce, input, output, count, type, op, stream);
  }

  void reduceScatter(const void* input, void* output, uint64_t count, hushring_type type, hushring_op op,
                     hushring_stream stream = nullptr) {
    check(hushring_reduce_scatter(get(), input, output, count, type, op, stream));
  }
  Request ireduceScatter(const void* input, void* output, uint64_t count, hushring_type type, hushring_op op,
                         hushring_stream stream = nullptr) {
    return begin(hushring_ireduce_scatter, input, output, count, type, op, stream);
  }

  void reduceScatterv(const void* input, void* output, const uint64_t* counts, hushring_type type, hushring_op op,
                      hushring_stream stream = nullptr) {
    check(hushring_reduce_scatterv(get(), input, output, counts, type, op, stream));
  }
  Request ireduceScatterv(const void* input, void* output, const uint64_t* counts, hushring_type type, hushring_op op,
                          hushring_stream stream = nullptr) {
    return begin(hushring_ireduce_scatterv, input, output, counts, type, op, stream);
  }

  void allgather(const void* input, void* output, uint64_t count, hushring_type type,
                 hushring_stream stream = nullptr) {
    check(hushring_allgather(get(), input, output, count, type, stream));
  }
  Request iallgather(const void* input, void* output, uint64_t count, hushring_type type,
                     hushring_stream stream = nullptr) {
    return begin(hushring_iallgather, input, output, count, type, stream);
  }

  void allgatherv(const void* input, void* output, const uint64_t* counts, hushring_type type,
                  hushring_stream stream = nullptr) {
    check(hushring_allgatherv(get(), input, output, counts, type, stream));
  }
  Request iallgatherv(const void* input, void* output, const uint64_t* counts, hushring_type type,
                      hushring_stream stream = nullptr) {
    return begin(hushring_iallgatherv, input, output, counts, type, stream);
  }

  void broadcast(const void* input, void* output, uint64_t count, hushring_type type, int root,
                 hushring_stream stream = nullptr) {
    check(hushring_broadcast(get(), input, output, count, type, root, stream));
  }
  Request ibroadcast(const void* input, void* output, uint64_t count, hushring_type type, int root,
                     hushring_stream stream = nullptr) {
    return begin(hushring_ibroadcast, input, output, count, type, root, stream);
  }

  void barrier() { check(hushring_barrier(get())); }
  Request ibarrier() { return begin(hushring_ibarrier); }

  Request allreduceInit(const void* input, void* output, uint64_t count, hushring_type type, hushring_op op) {
    return begin(hushring_allreduce_init, input, output, count, type, op);
  }

 private:
  struct Destroy {
    void operator()(hushring_comm* comm) const noexcept { hushring_comm_destroy(comm); }
  };

  template <class Function, class... Arguments>
  Request begin(Function function, Arguments... arguments) {
    Request request;
    check(function(get(), arguments..., &request.handle_));
    return request;
  }

  std::unique_ptr<hushring_comm, Destroy> handle_;
};

}  // namespace v1
}  // namespace hushring

#endif
