// The values that reductions give, against sums that each rank works out alone from every rank's seed.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <complex>
#include <cstring>
#include <random>
#include <thread>

#include "rank.h"

namespace {

template <class T>
T combine(MPI_Op op, T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): MPI_SIGNED_CHAR is a number
    const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
    if (op == MPI_SUM || op == MPI_PROD) return static_cast<T>(op == MPI_SUM ? x + y : x * y);
    if (op == MPI_BAND || op == MPI_BOR) return static_cast<T>(op == MPI_BAND ? x & y : x | y);
    if (op == MPI_LAND || op == MPI_LOR) return op == MPI_LAND ? x && y : x || y;
    if (op == MPI_BXOR || op == MPI_LXOR) return static_cast<T>(op == MPI_BXOR ? x ^ y : !x != !y);
  } else if (op == MPI_SUM || op == MPI_PROD) {
    return op == MPI_SUM ? a + b : a * b;
  }
  if constexpr (std::is_arithmetic_v<T>) return op == MPI_MAX ? std::max(a, b) : std::min(a, b);
  return {};
}

// Integers take all their bits. Floats are small and whole, so that no order of adding rounds.
template <class T>
T draw(std::mt19937_64& random) {
  if (random() % 4 == 0) return T();
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(random());
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(random() % 19) - 9;
  } else {
    return {draw<typename T::value_type>(random), draw<typename T::value_type>(random)};
  }
}

// Each rank goes through in place and not, and aligned and not, in its own order.
template <class T>
void reduceWith(MPI_Datatype type, const std::vector<MPI_Op>& ops) {
  static unsigned seed = 0;
  for (MPI_Op op : ops) {
    const int count = 1 + static_cast<int>(std::mt19937(++seed)() % 300), all = kRanks * count;
    std::vector<char> own(all * sizeof(T));
    std::vector<T> expected(all);
    for (int peer = 0; peer < kRanks; ++peer) {
      std::mt19937_64 random(seed * kRanks + peer);
      for (int i = 0; i < all; ++i) {
        const T value = draw<T>(random);
        if (peer == rank) std::memcpy(&own[i * sizeof(T)], &value, sizeof(T));
        expected[i] = peer == 0 ? value : combine<T>(op, expected[i], value);
      }
    }
    for (unsigned form = 0; form < 3; ++form) {
      const bool inPlace = (seed + form) % 2, aligned = (seed + rank) % 3 > 0, scatters = form == 2;
      std::vector<char> input = own, space(own.size() + 1, 'x');
      char* const output = space.data() + !aligned;
      if (inPlace) std::ranges::copy(own, output);
      const void* const source = inPlace ? MPI_IN_PLACE : input.data();
      MPI_Request request = MPI_REQUEST_NULL;
      if (form == 0) MPI_Allreduce(source, output, all, type, op, MPI_COMM_WORLD);
      if (form == 1) MPI_Iallreduce(source, output, all, type, op, MPI_COMM_WORLD, &request);
      if (scatters) MPI_Reduce_scatter_block(source, output, count, type, op, MPI_COMM_WORLD);
      MPI_Wait(&request, MPI_STATUS_IGNORE);
      for (int i = 0; i < (scatters ? count : all); ++i) {
        T found;
        std::memcpy(&found, output + i * sizeof(T), sizeof(T));
        REQUIRE(found == expected[i + (scatters ? rank * count : 0)]);
      }
      REQUIRE(input == own);
      for (size_t i = count * sizeof(T); scatters && i < own.size(); ++i)
        REQUIRE(output[i] == (inPlace ? own[i] : 'x'));
      ++taken;
    }
  }
}

// A copy on the GPU, or with `onHost` the vector itself.
class Placed {
 public:
  Placed(std::vector<int>& values, bool onHost) : values_(values), data_(values.data()) {
    if (!onHost) REQUIRE(cudaMalloc(&data_, bytes()) == cudaSuccess);
    copy(data_, values_.data());
  }
  Placed(const Placed&) = delete;
  Placed& operator=(const Placed&) = delete;
  ~Placed() {
    copy(values_.data(), data_);
    if (data_ != values_.data()) cudaFree(data_);
  }
  void* data() const { return data_; }

 private:
  size_t bytes() const { return values_.size() * sizeof(int); }
  void copy(void* to, const void* from) const {
    if (to != from) REQUIRE(cudaMemcpy(to, from, bytes(), cudaMemcpyDefault) == cudaSuccess);
  }

  std::vector<int>& values_;
  void* data_;
};

}  // namespace

void everyType() {
  const std::vector<MPI_Op> arithmetic = {MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN};
  const std::vector<MPI_Op> bitwise = {MPI_BAND, MPI_BOR, MPI_BXOR}, logical = {MPI_LAND, MPI_LOR, MPI_LXOR};
  for (const auto& ops : {arithmetic, bitwise, logical}) {
    reduceWith<signed char>(MPI_SIGNED_CHAR, ops);
    reduceWith<uint8_t>(MPI_UINT8_T, ops);
    reduceWith<int16_t>(MPI_SHORT, ops);
    reduceWith<uint16_t>(MPI_UINT16_T, ops);
    reduceWith<int>(MPI_INT, ops);
    reduceWith<unsigned>(MPI_UNSIGNED, ops);
    reduceWith<int64_t>(MPI_LONG, ops);
    reduceWith<uint64_t>(MPI_UNSIGNED_LONG_LONG, ops);
  }
  reduceWith<int64_t>(MPI_AINT, arithmetic);
  reduceWith<float>(MPI_FLOAT, arithmetic);
  reduceWith<double>(MPI_DOUBLE, arithmetic);
  reduceWith<std::complex<float>>(MPI_C_FLOAT_COMPLEX, {MPI_SUM});
  reduceWith<std::complex<double>>(MPI_C_DOUBLE_COMPLEX, {MPI_SUM});
  reduceWith<bool>(MPI_C_BOOL, logical);
  reduceWith<uint8_t>(MPI_BYTE, bitwise);

  Sum large(3, 300'000);
#if MPI_VERSION >= 4
  if (rank % 2)
    MPI_Allreduce_c(large.input.data(), large.output.data(), large.count(), MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  if (rank % 2 == 0) large.run();
#else
  large.run();
#endif
  REQUIRE(large.right());
  ++taken;
}

void leftToMpi() {
  long double wide = rank;
  MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  REQUIRE(wide == 6);
  int located[] = {rank == 2, rank};
  MPI_Allreduce(MPI_IN_PLACE, located, 1, MPI_2INT, MPI_MAXLOC, MPI_COMM_WORLD);
  REQUIRE(located[1] == 2);
  std::complex<double> turn(0, 1);
  MPI_Allreduce(MPI_IN_PLACE, &turn, 1, MPI_C_DOUBLE_COMPLEX, MPI_PROD, MPI_COMM_WORLD);
  REQUIRE(turn == 1.0);
  REQUIRE(MPI_Allreduce(MPI_IN_PLACE, located, 0, MPI_INT, MPI_SUM, MPI_COMM_WORLD) == MPI_SUCCESS);

  MPI_Op first = MPI_OP_NULL;
  MPI_Op_create([](void* in, void* out, int*, MPI_Datatype*) { std::memcpy(out, in, sizeof(int)); }, 0, &first);
  int value = 7 + rank;
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, first, MPI_COMM_WORLD);
  REQUIRE(value == 7);
  MPI_Op_free(&first);

  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  float real = 1;
  int errorClass = 0;
  MPI_Error_class(MPI_Allreduce(MPI_IN_PLACE, &real, 1, MPI_FLOAT, MPI_BAND, MPI_COMM_WORLD), &errorClass);
  REQUIRE(errorClass == MPI_ERR_OP);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

// Rank 1 stays on the host, and rank 2 has its input there. The other two are wholly on the GPU.
void onGpu() {
  for (int form = 0; form < 5; ++form) {
    Sum sum(form);
    {
      const Placed input(sum.input, rank == 1 || rank == 2), output(sum.output, rank == 1);
      MPI_Request request = MPI_REQUEST_NULL;
      if (form == 0 || form == 2) {
        MPI_Iallreduce(input.data(), output.data(), sum.count(), MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
        std::thread([&] { MPI_Wait(&request, MPI_STATUS_IGNORE); }).join();
      } else if (form == 1) {
        MPI_Allreduce(input.data(), output.data(), sum.count(), MPI_INT, MPI_SUM, MPI_COMM_WORLD);
      } else if (form == 3) {
        MPI_Allreduce_init(input.data(), output.data(), sum.count(), MPI_INT, MPI_SUM, MPI_COMM_WORLD, MPI_INFO_NULL,
                           &request);
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Request_free(&request);
      } else {
        MPI_Allreduce(input.data(), output.data(), sum.count(), MPI_INT, MPI_LAND, MPI_COMM_WORLD);
        sum.expected = 1;
      }
    }
    REQUIRE(sum.right());
    ++taken;
  }
  std::vector<int> all = {1, 2, 3, 4}, own = {0};
  MPI_Reduce_scatter_block(Placed(all, rank == 1).data(), Placed(own, rank == 1).data(), 1, MPI_INT, MPI_SUM,
                           MPI_COMM_WORLD);
  REQUIRE(own[0] == 4 * (rank + 1));
  ++taken;
  std::vector<int> blocks = {1, 2, 3, 4, 5, 6, 7, 8};
  MPI_Reduce_scatter_block(MPI_IN_PLACE, Placed(blocks, rank == 1).data(), 2, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  REQUIRE(blocks[0] == 8 * rank + 4 && blocks[1] == 8 * rank + 8 && blocks[7] == 8);
  ++taken;
}
