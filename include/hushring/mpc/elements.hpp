// Part of hushring/mpc.hpp: how the elements of a range lie in memory, and how they are packed.
#ifndef HUSHRING_MPC_ELEMENTS_HPP_
#define HUSHRING_MPC_ELEMENTS_HPP_

#include <cstring>
#include <hushring/mpc/copies.hpp>
#include <type_traits>

// Thrust is included here wherever the program could include it, so that the order of includes decides nothing.
// CUDA 13's refuses C++14, and CUDA 12's warns of it, which a program without Thrust should not hear.
#if __has_include(<thrust/type_traits/is_contiguous_iterator.h>) && \
    (__cplusplus >= 201703L || CUDART_VERSION < 13000 || defined(CCCL_IGNORE_DEPRECATED_CPP_DIALECT))
#define HUSHRING_MPC_HAS_THRUST_
#pragma push_macro("THRUST_IGNORE_DEPRECATED_CPP_DIALECT")
#undef THRUST_IGNORE_DEPRECATED_CPP_DIALECT
#define THRUST_IGNORE_DEPRECATED_CPP_DIALECT
#include <thrust/type_traits/is_contiguous_iterator.h>
#pragma pop_macro("THRUST_IGNORE_DEPRECATED_CPP_DIALECT")
#endif

namespace hushring {
inline namespace v1 {
namespace mpc {

// Whether every bit of a T is known to belong to a member. Otherwise its padding, which may hold whatever was in that
// memory before, is sent as zeros. Finding it takes GCC 11; with other compilers, specialise this for a type without
// any.
template <class T>
struct Unpadded : std::integral_constant<bool, __has_unique_object_representations(T) ||
                                                   std::is_same<T, float>::value || std::is_same<T, double>::value> {};

// Every stride-th element of GPU memory, for use as a Buffer's iterator.
template <class T>
struct Strided {
  using value_type = std::remove_const_t<T>;

  __host__ __device__ T& operator[](size_t index) const { return first[static_cast<ptrdiff_t>(index) * stride]; }

  T* first = nullptr;
  ptrdiff_t stride = 1;
};

namespace detail {

template <class T>
T* rawPointer(T* pointer) {
  return pointer;
}

template <class Pointer>
auto rawPointer(Pointer pointer) {
  return pointer.get();
}

template <class Iterator>
struct Range {
  using Value = std::remove_const_t<typename Iterator::value_type>;
#ifdef HUSHRING_MPC_HAS_THRUST_
  using Contiguous = std::integral_constant<bool, thrust::is_contiguous_iterator<Iterator>::value>;
#else
  using Contiguous = std::false_type;
#endif
  static auto address(Iterator first) { return rawPointer(&*first); }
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

template <class T>
void clearPaddingOnHost(void* elements, size_t count) {
  for (const Gap& gap : gapsOf<T>()) {
    for (size_t i = 0; i < count; ++i) clearGap<T>(elements, i, gap);
  }
}

// What follows works in a stream of the current GPU.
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
void launch(void (*kernel)(First, Second, size_t), First first, Second second, size_t count, cudaStream_t stream) {
  constexpr size_t kThreads = 256, kMostBlocks = 4096;
  const auto blocks = static_cast<unsigned>(std::min(count / kThreads + 1, kMostBlocks));
  kernel<<<blocks, kThreads, 0, stream>>>(first, second, count);
  checkCuda(cudaGetLastError(), "copying a range that is not contiguous");
}

template <class From, class To>
void copyByKernel(From from, To to, size_t count, cudaStream_t stream) {
  launch(copyKernel<From, To>, from, to, count, stream);
}

template <class T>
void clearPadding(T* elements, size_t count, cudaStream_t stream) {
  for (const Gap& gap : gapsOf<T>()) launch(clearKernel<T>, elements, gap, count, stream);
}
#else
template <class From, class To>
void copyByKernel(From, To, size_t, cudaStream_t) {
  static_assert(sizeof(From) == 0, "this range needs a kernel to copy it: compile this file with nvcc");
}

template <class T>
void clearPadding(T*, size_t, cudaStream_t);
#endif

// Whether a range's bytes can be copied as they are.
template <class Iterator>
using Flat = std::integral_constant<bool, Range<Iterator>::Contiguous::value &&
                                              Unpadded<typename Range<Iterator>::Value>::value>;

inline void copyBytes(const void* from, void* to, size_t bytes, cudaStream_t stream) {
  checkCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying a range's elements");
}

template <class Iterator>
void pack(Iterator first, size_t count, Copy copy, cudaStream_t stream, std::true_type /*flat*/) {
  copyBytes(Range<Iterator>::address(first), copy.data, count * sizeof(typename Range<Iterator>::Value), stream);
}

template <class Iterator>
void pack(Iterator first, size_t count, Copy copy, cudaStream_t stream, std::false_type /*flat*/) {
  using Value = typename Range<Iterator>::Value;
  copyByKernel(first, static_cast<Value*>(copy.data), count, stream);
  if (!copy.onHost()) return clearPadding(static_cast<Value*>(copy.data), count, stream);
  if (gapsOf<Value>().empty()) return;
  checkCuda(cudaStreamSynchronize(stream), "packing elements with padding");
  clearPaddingOnHost<Value>(copy.data, count);
}

template <class Iterator>
void unpack(Copy copy, Iterator first, size_t count, cudaStream_t stream, std::true_type /*flat*/) {
  copyBytes(copy.data, Range<Iterator>::address(first), count * sizeof(typename Range<Iterator>::Value), stream);
}

template <class Iterator>
void unpack(Copy copy, Iterator first, size_t count, cudaStream_t stream, std::false_type /*flat*/) {
  copyByKernel(static_cast<typename Range<Iterator>::Value*>(copy.data), first, count, stream);
}

}  // namespace detail
}  // namespace mpc
}  // namespace v1
}  // namespace hushring

#endif
