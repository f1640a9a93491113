// transmit(party), receive(party) and join() on GPU buffers, for MPC frameworks. docs/guide/mpc.md is the guide.
// C++14, header only. Ranges that are not contiguous need nvcc.
#ifndef HUSHRING_MPC_HPP_
#define HUSHRING_MPC_HPP_

#include <hushring/mpc/party.hpp>

namespace hushring {
inline namespace v1 {
namespace mpc {

// `count` elements that someone else owns, with at most one transfer under way. From transmit or receive until join
// they belong to the transfer. The iterator is a pointer, a Strided, or anything that a kernel can index, as Thrust's.
// A transfer that fails, or that is never joined, fails the whole party.
template <class Iterator>
class Buffer {
 public:
  Buffer(Lane lane, Iterator first, size_t count) : lane_(lane), first_(first), count_(count) {}
  Buffer(Buffer&&) = default;

  // These return at once. Between two parties, a lane's transmits pair up with its receives in the order of the calls.
  void transmit(int party) {
    transfer_.send(lane_, party, bytes(), [&] { return source(Contiguous()); });
  }
  void receive(int party) {
    transfer_.receive(lane_, party, bytes(), [&] { return target(Contiguous()); });
    deliver_ = [](Buffer& buffer) { buffer.deliver(Contiguous()); };
  }

  // Waits for the transfer, if there is one. Any stream may then use the elements.
  void join() {
    transfer_.join([&] { deliver_(*this); });
  }
  bool pending() const noexcept { return transfer_.pending(); }

 private:
  using Range = detail::Range<Iterator>;
  using Value = typename Range::Value;
  using Contiguous = typename Range::Contiguous;
  static_assert(std::is_trivially_copyable<Value>::value, "elements travel as bytes");

  uint64_t bytes() const { return count_ * sizeof(Value); }

  // The caller's padding is not ours to clear, so such elements pass through a copy. It is on the host, where clearing
  // needs no kernel.
  const void* source(std::true_type) {
    const void* const elements = Range::address(first_);
    if (!elements || detail::gapsOf<Value>().empty()) return elements;
    cleared_.resize(bytes());
    download(elements);
    detail::clearPaddingOnHost<Value>(cleared_.data(), count_);
    return cleared_.data();
  }
  void download(const void* elements) {
    const int gpu = transfer_.gpu();
    if (gpu < 0) {
      cudaPointerAttributes memory{};
      if (cudaPointerGetAttributes(&memory, elements) != cudaSuccess) cudaGetLastError();  // there may be no driver
      if (memory.type == cudaMemoryTypeDevice)
        throw std::invalid_argument("a buffer is on a GPU, and its stage has none");
      std::memcpy(cleared_.data(), elements, bytes());
      return;
    }
    cudaStream_t const stream = transfer_.stream();
    const detail::OnGpu selected(gpu);
    detail::checkCuda(cudaStreamSynchronize(stream), "waiting for elements with padding");
    detail::copyBytes(elements, cleared_.data(), bytes(), stream);
    detail::checkCuda(cudaStreamSynchronize(stream), "copying elements with padding");
  }
  void* target(std::true_type) { return Range::address(first_); }
  void deliver(std::true_type) {}

  // Other ranges pass through a packed copy.
  const void* source(std::false_type) { return transfer_.packedCopy(first_, count_); }
  void* target(std::false_type) { return transfer_.emptyCopy(); }
  void deliver(std::false_type) { transfer_.unpackCopy(first_, count_); }

  Lane lane_;
  Iterator first_;
  size_t count_;
  std::vector<unsigned char> cleared_;
  // Set by receive, so that a range that is only transmitted need not be writable.
  void (*deliver_)(Buffer&) = nullptr;
  detail::Transfer transfer_;  // last, so that it ends before cleared_ goes
};

template <class Iterator>
Buffer<Iterator> buffer(Lane lane, Iterator first, size_t count) {
  return {lane, first, count};
}

template <class T>
Buffer<Strided<T>> buffer(Lane lane, T* first, size_t count, ptrdiff_t stride) {
  return {lane, {first, stride}, count};
}

// Transfers of elements on the stage's GPU, through a packed copy. A link keeps no pointer to them, so between its
// calls they may be overwritten, moved or freed, and it may be a member that outlives them, as in Piranha's
// DeviceDataBase. Otherwise it behaves as a Buffer does.
template <class T>
class Link {
 public:
  // Takes the copy in the lane's stream, so later work in that stream may change the elements.
  template <class Iterator>
  void transmit(Lane lane, Iterator first, size_t count, int party) {
    requireElementsOf<Iterator>();
    transfer_.send(withGpu(lane), party, count * sizeof(T), [&] { return transfer_.packedCopy(first, count); });
  }
  void receive(Lane lane, size_t count, int party) {
    transfer_.receive(withGpu(lane), party, count * sizeof(T), [&] { return transfer_.emptyCopy(); });
  }

  // Waits for the transfer, if there is one, and after a receive writes the elements. Any stream may then use them.
  template <class Iterator>
  void join(Iterator first, size_t count) {
    requireElementsOf<Iterator>();
    transfer_.join([&] { transfer_.unpackCopy(first, count); });
  }
  // After a transmit no range is needed.
  void join() {
    if (transfer_.receiving()) throw std::logic_error("the link is receiving; give join the range to write");
    transfer_.join([] {});
  }
  bool pending() const noexcept { return transfer_.pending(); }

 private:
  template <class Iterator>
  static void requireElementsOf() {
    static_assert(std::is_trivially_copyable<T>::value, "elements travel as bytes");
    static_assert(std::is_same<typename detail::Range<Iterator>::Value, T>::value, "the range has another type");
  }

  static Lane withGpu(Lane lane) {
    if (!lane.party || lane.party->gpu(lane.stage) >= 0) return lane;
    throw std::invalid_argument("a link needs a stage with a GPU; use mpc::buffer for host memory");
  }

  detail::Transfer transfer_;
};

}  // namespace mpc
}  // namespace v1
}  // namespace hushring

#endif
