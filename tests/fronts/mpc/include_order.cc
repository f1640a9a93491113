// One party of test_adapter.py, built with each order of includes: include_order PARTY_FILE NUMBER KEY_FILE
#ifdef HUSHRING_FIRST
#include <hushring/mpc.hpp>
#endif

#include <thrust/device_ptr.h>
#include <thrust/iterator/detail/normal_iterator.h>

#include <array>
#include <cstdio>

#ifndef HUSHRING_FIRST
#include <hushring/mpc.hpp>
#endif

int main(int, char** argv) try {
  namespace mpc = hushring::mpc;
  using Words = std::array<uint64_t, 6>;
  mpc::Party party(argv[1], std::stoi(argv[2]), argv[3]);
  const uint64_t own = party.number(), other = 1 - own;
  Words words = {own, 5, 6};
  void* memory = nullptr;
  cudaMalloc(&memory, sizeof words);
  cudaMemcpy(memory, words.data(), sizeof words, cudaMemcpyHostToDevice);

  const thrust::device_ptr<uint64_t> pointer(static_cast<uint64_t*>(memory));
  const thrust::detail::normal_iterator<thrust::device_ptr<uint64_t>> ofVector(pointer + 3);
  std::fputs("begin exchange\n", stderr);
  auto out = mpc::buffer(party.lane(), pointer, 3);
  auto in = mpc::buffer(party.lane(), ofVector, 3);
  out.transmit(static_cast<int>(other));
  in.receive(static_cast<int>(other));
  out.join();
  in.join();
  std::fputs("end exchange\n", stderr);

  cudaMemcpy(words.data(), memory, sizeof words, cudaMemcpyDeviceToHost);
  return words == Words{own, 5, 6, other, 5, 6} ? 0 : 1;
} catch (const std::exception& error) {
  std::printf("error: %s\n", error.what());
  return 1;
}
