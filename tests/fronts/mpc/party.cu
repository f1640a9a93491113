// One party of test_adapter.py: party PARTY_FILE NUMBER KEY_FILE SCENARIO GPU...
#if __cplusplus >= 201703L
#include <thrust/device_vector.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/permutation_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#endif

#include <cstdio>
#include <hushring/mpc.hpp>
#include <map>
#include <random>
#include <thread>

namespace {

namespace mpc = hushring::mpc;
using Words = std::vector<uint64_t>;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

template <class Exception, class Body>
void printRefusal(Body body) {
  try {
    body();
  } catch (const Exception& error) {
    std::printf("refused: %s\n", error.what());
  }
}

Words wordsOf(int seed, size_t count) {
  std::mt19937_64 random(seed);
  Words words(count);
  for (uint64_t& word : words) word = random();
  return words;
}

uint64_t* upload(const Words& words) {
  uint64_t* memory = nullptr;
  require(cudaMalloc(&memory, words.size() * 8 + 8) == cudaSuccess, "cudaMalloc");
  require(cudaMemcpy(memory, words.data(), words.size() * 8, cudaMemcpyHostToDevice) == cudaSuccess, "upload");
  require(cudaStreamSynchronize(nullptr) == cudaSuccess, "upload");
  return memory;
}

Words download(const uint64_t* memory, size_t count) {
  Words words(count);
  require(cudaMemcpy(words.data(), memory, count * 8, cudaMemcpyDeviceToHost) == cudaSuccess, "download");
  return words;
}

// Every transfer of every pair and stage is pending at once. The stages start in opposite orders at the two ends.
void allAtOnce(mpc::Party& party) {
  const auto message = [](int from, int to, int stage, size_t count) {
    return wordsOf(from * 64 + to * 8 + stage, count);
  };
  std::vector<mpc::Buffer<uint64_t*>> buffers;
  std::vector<std::pair<uint64_t*, Words>> expected;
  for (int turn = 0; turn < 2 * party.stages(); ++turn) {
    const bool sending = turn >= party.stages();
    const int stage = sending ? turn - party.stages() : party.stages() - 1 - turn;
    cudaSetDevice(party.gpu(stage));
    for (int other = 0; other < party.parties(); ++other) {
      if (other == party.number()) continue;
      for (const size_t count : {size_t{stage == 0 ? 4100U : 3U}, size_t{0}, size_t{1}}) {
        uint64_t* const memory = upload(sending ? message(party.number(), other, stage, count) : Words(count));
        buffers.push_back(mpc::buffer(party.lane(stage), memory, count));
        sending ? buffers.back().transmit(other) : buffers.back().receive(other);
        if (!sending) expected.emplace_back(memory, message(other, party.number(), stage, count));
      }
    }
  }
  for (auto each = buffers.rbegin(); each != buffers.rend(); ++each) each->join();
  for (const auto& each : expected) require(download(each.first, each.second.size()) == each.second, "wrong words");
}

// Each party sends every third word, backwards, and takes the next party's into its odd places. Twice, with new words.
void strided(mpc::Party& party) {
  constexpr size_t kCount = 600;
  const int stage = party.stages() - 1, me = party.number();
  const int next = (me + 1) % party.parties(), previous = (me + party.parties() - 1) % party.parties();
  cudaStream_t stream;
  cudaSetDevice(party.gpu(stage));
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess, "stream");
  Words expected = wordsOf(99, 2 * kCount);
  uint64_t *const from = upload(Words(3 * kCount)), *const into = upload(expected);
  uint64_t* const rounds[] = {upload(wordsOf(me, 3 * kCount)), upload(wordsOf(me + 10, 3 * kCount))};
  cudaSetDevice(0);
  auto out = mpc::buffer(party.lane(stage, stream), const_cast<const uint64_t*>(from) + 3 * (kCount - 1), kCount, -3);
  auto in = mpc::buffer(party.lane(stage, stream), into + 1, kCount, 2);
  for (const int round : {0, 1}) {
    cudaMemcpyAsync(from, rounds[round], 3 * kCount * 8, cudaMemcpyDeviceToDevice, stream);
    out.transmit(previous);
    in.receive(next);
    in.join();
    out.join();
    const Words sent = wordsOf(next + 10 * round, 3 * kCount);
    for (size_t i = 0; i < kCount; ++i) expected[2 * i + 1] = sent[3 * (kCount - 1 - i)];
    require(download(into, 2 * kCount) == expected, "wrong strided words");
  }
  int current = -1;
  require(cudaGetDevice(&current) == cudaSuccess && current == 0, "the current GPU changed");
}

// The default stream fills a host buffer long after its transmit has returned.
void filledLate(mpc::Party& party) {
  cudaSetDevice(party.gpu(0));
  uint64_t sent = 0, received = 0;
  const auto fill = [](void* word) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    *static_cast<uint64_t*>(word) = 42;
  };
  require(cudaLaunchHostFunc(nullptr, fill, &sent) == cudaSuccess, "cudaLaunchHostFunc");
  auto out = mpc::buffer(party.lane(), &sent, 1), in = mpc::buffer(party.lane(), &received, 1);
  out.transmit((party.number() + 1) % party.parties());
  in.receive((party.number() + party.parties() - 1) % party.parties());
  in.join();
  out.join();
  require(received == 42, "a host buffer left before the default stream had filled it");
}

struct Padded {
  uint8_t flag;
  uint64_t share;
  uint8_t bits : 3;
};

// Every byte of the elements is set, and so is the memory that the packed copy will get. Only members may arrive.
template <size_t kCount>
void padding(mpc::Party& party) {
  constexpr size_t kWords = sizeof(Padded) / 8;
  const bool hasGpu = party.gpu(0) >= 0;
  const Words ones(2 * kCount * kWords, ~uint64_t{0});
  Words wanted;
  for (size_t i = 0; i < kCount; ++i) wanted.insert(wanted.end(), {0xff, ~uint64_t{0}, 7});
  const auto check = [&](auto out) {
    Words received(wanted.size());
    auto in = mpc::buffer(party.lane(), received.data(), received.size());
    out.transmit((party.number() + 1) % party.parties());
    auto moved = std::move(out);
    in.receive((party.number() + party.parties() - 1) % party.parties());
    in.join();
    moved.join();
    require(received == wanted, "padding was sent");
  };
  check(mpc::buffer(party.lane(), reinterpret_cast<const Padded*>(ones.data()), kCount));
  if (!hasGpu) return;
  void* used = nullptr;
  require(cudaMallocAsync(&used, kCount * sizeof(Padded), nullptr) == cudaSuccess, "cudaMallocAsync");
  cudaMemsetAsync(used, 0xff, kCount * sizeof(Padded), nullptr);
  cudaFreeAsync(used, nullptr);
  uint64_t* const memory = upload(ones);
  check(mpc::buffer(party.lane(), reinterpret_cast<Padded*>(memory), kCount, 2));
  check(mpc::buffer(party.lane(), reinterpret_cast<Padded*>(memory), kCount));
  mpc::Link<Padded> link;
  Words received(wanted.size());
  link.transmit(party.lane(), reinterpret_cast<Padded*>(memory), kCount, 1 - party.number());
  party.comm().recv(received.data(), 8 * received.size(), 1 - party.number());
  link.join();
  require(received == wanted, "a link sent padding");
  require(download(memory, ones.size()) == ones, "the caller's padding was changed");
}

void paddingOfBothSizes(mpc::Party& party) {
  padding<300>(party);
  padding<5>(party);
}

// Ranges of random sizes and strides, on two streams that share the stage's copies. Before the joins, what was sent is
// overwritten, and the memory that is to receive is freed and allocated again.
void links(mpc::Party& party) {
  const int other = 1 - party.number();
  cudaStream_t streams[2] = {};
  require(cudaStreamCreateWithFlags(&streams[1], cudaStreamNonBlocking) == cudaSuccess, "stream");
  std::mt19937 random(7);
  std::vector<size_t> counts = {0, 1, 512, 513};
  while (counts.size() < 16) counts.push_back(random() % 1200);
  mpc::Link<uint64_t> out, in;
  for (const size_t count : counts) {
    const mpc::Lane lane = party.lane(0, streams[random() % 2]);
    const ptrdiff_t sentStride = 1 + random() % 3, receivedStride = 1 + random() % 3;
    const int seed = static_cast<int>(random() % 1000);
    uint64_t *const from = upload(wordsOf(seed + party.number(), 3 * count)), *into = upload(Words(count));
    if (sentStride == 1) out.transmit(lane, from, count, other);
    if (sentStride > 1) out.transmit(lane, mpc::Strided<uint64_t>{from, sentStride}, count, other);
    cudaMemsetAsync(from, 0, 3 * count * 8, lane.stream);
    in.receive(lane, count, other);
    cudaFree(std::exchange(into, upload(Words(3 * count, 7))));
    cudaFree(from);
    mpc::Link<uint64_t> moved = std::move(in);
    if (receivedStride == 1) moved.join(into, count);
    if (receivedStride > 1) moved.join(mpc::Strided<uint64_t>{into, receivedStride}, count);
    in = std::move(moved);
    out.join();
    const Words sent = wordsOf(seed + other, 3 * count);
    Words expected(3 * count, 7);
    for (size_t i = 0; i < count; ++i) expected[i * receivedStride] = sent[i * sentStride];
    require(download(into, 3 * count) == expected, "wrong words through a link");
  }

  uint64_t* const words = upload(Words(3));
  out.transmit(party.lane(), words, 3, other);
  in.receive(party.lane(), 3, other);
  printRefusal<std::logic_error>([&] { in.join(); });
  printRefusal<std::logic_error>([&] { in.receive(party.lane(), 3, other); });
  printRefusal<std::invalid_argument>([&] { mpc::Link<uint64_t>().receive(party.lane(1), 3, other); });
  out.join();
  in.join(words, 3);
}

// As in Piranha, the link is in a base class, so the elements are freed first. The message comes just then.
void outlivesElements(mpc::Party& party) {
  constexpr size_t kCount = 1000;
  struct Base {
    ~Base() {
      party.comm().barrier();
      uint64_t word = 0;
      party.comm().recv(&word, 8, 0);  // it ends after the link's message
    }
    mpc::Party& party;
    mpc::Link<uint64_t> link;
  };
  struct Owner : Base {
    explicit Owner(mpc::Party& of) : Base{of, {}} {}
    ~Owner() { cudaFree(elements); }
    uint64_t* elements = upload(Words(kCount));
  };
  if (party.number() == 1) {
    Owner(party).link.receive(party.lane(), kCount, 0);
    require(cudaDeviceSynchronize() == cudaSuccess, "a kernel wrote to freed memory");
  } else {
    const Words words(kCount);
    party.comm().barrier();
    party.comm().send(words.data(), 8 * kCount, 1);
    party.comm().send(words.data(), 8, 1);
  }
  party.comm().barrier();
}

void shrunkRange(mpc::Party& party) {
  uint64_t* const words = upload(Words(3));
  mpc::Link<uint64_t> link;
  party.number() == 0 ? link.transmit(party.lane(), words, 3, 1) : link.receive(party.lane(), 3, 0);
  link.join(words, 2);
  party.comm().barrier();
}

// Marks the rounds of each kind of message in softgpu's trace. The first round is outside the marks.
void costs(mpc::Party& party) {
  const int other = 1 - party.number();
  uint64_t *const from = upload(Words(4000)), *const into = upload(Words(4000));
  const auto marked = [&](const char* name, auto round) {
    round();
    std::fprintf(stderr, "begin %s\n", name);
    for (int i = 0; i < 10; ++i) round();
    std::fprintf(stderr, "end %s\n", name);
  };
  const auto exchange = [&](auto out, auto in) {
    out.transmit(other);
    in.receive(other);
    out.join();
    in.join();
  };
  const auto throughLinks = [&](auto source, auto target, size_t count) {
    mpc::Link<uint64_t> out, in;
    out.transmit(party.lane(), source, count, other);
    in.receive(party.lane(), count, other);
    out.join();
    in.join(target, count);
  };
  const mpc::Strided<uint64_t> evens{from, 2}, odds{into + 1, 2};
  const auto buffers = [&](auto source, auto target, size_t count) {
    exchange(mpc::buffer(party.lane(), source, count), mpc::buffer(party.lane(), target, count));
  };
  marked("small buffer", [&] { buffers(from, into, 512); });
  marked("small strided buffer", [&] { buffers(evens, odds, 512); });
  marked("small link", [&] { throughLinks(from, into, 512); });
  marked("small strided link", [&] { throughLinks(evens, odds, 512); });
  size_t count = 1000;
  marked("large strided buffer", [&] { buffers(evens, odds, count--); });
  marked("large link", [&] { throughLinks(from, into, count--); });
}

#if __cplusplus >= 201703L
struct Twice {
  __host__ __device__ uint64_t operator()(uint64_t value) const { return 2 * value; }
};

// A range that cannot be written goes into a vector's, and from there into a strided one that is built as Piranha's is.
void thrustRanges(mpc::Party& party) {
  using Contiguous = thrust::device_vector<uint64_t>::iterator;
  static_assert(mpc::detail::Range<Contiguous>::Contiguous::value, "a vector needs no packed copy");
  cudaSetDevice(party.gpu(0));
  uint64_t *const middle = upload(Words(3)), *const end = upload(Words(6, 7));
  const auto evens = thrust::make_transform_iterator(thrust::counting_iterator<uint64_t>(0), Twice());
  auto first = mpc::buffer(party.lane(), evens + 1, 3);
  auto second = mpc::buffer(party.lane(), Contiguous(thrust::device_pointer_cast(middle)), 3);
  auto third = mpc::buffer(party.lane(),
                           thrust::make_permutation_iterator(Contiguous(thrust::device_pointer_cast(end)), evens), 3);
  const auto pass = [&](auto& from, auto& to) {
    from.transmit((party.number() + 1) % party.parties());
    to.receive((party.number() + party.parties() - 1) % party.parties());
    from.join();
    to.join();
  };
  pass(first, second);
  pass(second, third);
  require(download(end, 6) == Words{2, 7, 4, 7, 6, 7}, "wrong words through Thrust's iterators");
}
#endif

void transfers(mpc::Party& party) {
  allAtOnce(party);
  strided(party);
  filledLate(party);
#if __cplusplus >= 201703L
  thrustRanges(party);
#endif
}

void misuse(mpc::Party& party) {
  uint64_t word = 40 + party.number();
  auto buffer = mpc::buffer(party.lane(), &word, 1);
  buffer.join();
  printRefusal<std::invalid_argument>([&] { party.lane(1); });
  printRefusal<std::invalid_argument>([&] { buffer.transmit(2); });
  mpc::Lane unset;
  printRefusal<std::logic_error>([&] { mpc::buffer(unset, &word, 1).transmit(0); });
  printRefusal<std::logic_error>([&] { mpc::buffer(mpc::Lane{}, &word, 1, 2).receive(0); });
  printRefusal<std::invalid_argument>([&] { mpc::buffer(mpc::Lane{&party, 3}, &word, 1).receive(0); });
  party.number() == 0 ? buffer.transmit(1) : buffer.receive(0);
  printRefusal<std::logic_error>([&] { buffer.receive(0); });
  buffer.join();
  require(word == 40, "a refusal spoiled the next transfer");
}

// In these, party 1 spoils stage 0 while both wait on stage 1 for a message that never comes.
template <class Spoil>
void whileWaiting(mpc::Party& party, Spoil spoil) {
  uint64_t word = 0;
  auto waiting = mpc::buffer(party.lane(1), &word, 1);
  waiting.receive(1 - party.number());
  party.comm().barrier();
  printRefusal<std::length_error>(spoil);
  waiting.join();
}

void shortMessage(mpc::Party& party) {
  whileWaiting(party, [&] {
    uint64_t words[3] = {};
    auto buffer = mpc::buffer(party.lane(), words, 2 + party.number());
    party.number() == 0 ? buffer.transmit(1) : buffer.receive(0);
    buffer.join();
  });
}

void neverJoined(mpc::Party& party) {
  whileWaiting(party, [&] {
    uint64_t word = 0;
    if (party.number() == 1) mpc::buffer(party.lane(), &word, 1).receive(0);
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(mpc::Party&)> scenarios = {
      {"join", [](mpc::Party&) {}},    {"transfers", transfers}, {"misuse", misuse},
      {"padding", paddingOfBothSizes}, {"links", links},         {"outlives", outlivesElements},
      {"shrunk", shrunkRange},         {"costs", costs},         {"short", shortMessage},
      {"unjoined", neverJoined}};
  std::vector<int> gpus;
  for (int i = 5; i < argc; ++i) gpus.push_back(std::stoi(argv[i]));
  mpc::Party party(argv[1], std::stoi(argv[2]), argv[3], gpus);
  scenarios.at(argv[4])(party);
  std::printf("party %d of %d is done\n", party.number(), party.parties());
} catch (const std::exception& error) {
  std::printf("error: %s\n", error.what());
  return 1;
}
