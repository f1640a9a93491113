// allreduce TYPE ROUNDS SECONDS BYTES,... CONTENDER...
// A rank of two-nodes.sh. It times sums of float32 or int32 in interleaved rounds, and prints each figure as JSON.
// A contender is mpi, hushring, one of Hushring's algorithms, or sealed: hushring without HEAR's masks.
#include <mpi.h>

#include <bit>
#include <fstream>
#include <hushring/hushring.hpp>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "base/error.h"
#include "base/file.h"
#include "base/settings.h"
#include "net/transport/tcp/interfaces.h"
#include "tune/stopwatch.h"

namespace hushring::perf {
namespace {

using Json = nlohmann::ordered_json;

double greatest(double ours) {
  MPI_Allreduce(MPI_IN_PLACE, &ours, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return ours;
}

double bytesSentOn(const std::string& interface) {
  std::ifstream table("/proc/self/net/dev");
  for (std::string word; table >> word && word != interface + ':';) continue;
  double field = 0;
  for (int i = 0; i < 9; ++i) table >> field;
  if (!table) throw Error(Error::kSystem, "/proc/self/net/dev has no counters for ", interface);
  return field;
}

class Job {
 public:
  Job(bool integers, size_t mostBytes)
      : integers_(integers), input_(mostBytes / sizeof(float)), output_(input_.size()) {
    for (size_t i = 0; i < input_.size(); ++i) input_[i] = bitsOf(i % kPeriod + comm_.rank());
    if (comm_.nodes() != 2) throw Error(Error::kUsage, "this needs two nodes, and not ", comm_.nodes());
  }

  int rank() const { return comm_.rank(); }

  // Microseconds for one iteration, at the slowest rank.
  double time(const std::string& contender, size_t bytes, unsigned iterations) {
    const int count = static_cast<int>(bytes / sizeof(float));
    const bool mpi = contender == "mpi", sealed = contender == "sealed";
    if (!mpi) comm_.setAlgorithm(contender == "hushring" || sealed ? "auto" : contender.c_str());
    if (settings().hear) comm_.setMasking(sealed ? HUSHRING_MASK_NOTHING : HUSHRING_MASK_OWN_EXPONENTS);
    MPI_Barrier(MPI_COMM_WORLD);
    const tuning::Stopwatch watch;
    for (unsigned i = 0; i < iterations; ++i) {
      if (mpi) {
        MPI_Allreduce(input_.data(), output_.data(), count, integers_ ? MPI_INT : MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      } else {
        comm_.allreduce(input_.data(), output_.data(), count, integers_ ? HUSHRING_INT32 : HUSHRING_FLOAT32,
                        HUSHRING_SUM);
      }
    }
    return greatest(watch.microseconds() / iterations);
  }

  void check(const std::string& contender, size_t bytes) {
    std::fill_n(output_.begin(), bytes / sizeof(float), -1);
    time(contender, bytes, 1);
    const size_t ranks = comm_.size();
    for (size_t i = 0; i < bytes / sizeof(float); ++i) {
      const size_t sum = i % kPeriod * ranks + ranks * (ranks - 1) / 2;
      if (output_[i] != bitsOf(sum)) throw Error(Error::kInternal, contender, " gave a wrong sum");
    }
  }

  // What this node sends for one iteration, across the link and to itself.
  Json traffic(const std::string& contender, size_t bytes) {
    const double link = bytesSentOn(interface_.name), loopback = bytesSentOn("lo");
    time(contender, bytes, 1);
    return {{"link", bytesSentOn(interface_.name) - link}, {"loopback", bytesSentOn("lo") - loopback}};
  }

 private:
  static constexpr size_t kPeriod = 65521;

  uint32_t bitsOf(size_t value) const { return integers_ ? value : std::bit_cast<uint32_t>(static_cast<float>(value)); }

  const bool integers_;
  Comm comm_;
  const Interface interface_ = configuredInterfaces().at(0);
  std::vector<uint32_t> input_, output_;
};

std::string mpiVersion() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return std::string(split(text.data(), ',')[0]);
}

void measure(bool integers, unsigned rounds, double seconds, const std::vector<size_t>& sizes,
             std::vector<std::string> contenders) {
  Job job(integers, std::ranges::max(sizes));
  const std::string congestion = readSystemFile("/proc/sys/net/ipv4/tcp_congestion_control").value_or("unknown");
  Json findings = {{"facts", {{"mpi", mpiVersion()}, {"allreduce_congestion_control", split(congestion, '\n')[0]}}}};
  std::minstd_rand alike;  // NOLINT(cert-msc32-c,cert-msc51-cpp): every rank must shuffle the same way
  for (const size_t bytes : sizes) {
    const std::string size = concat(bytes);
    std::map<std::string, unsigned> iterations;
    for (const std::string& contender : contenders) {
      job.check(contender, bytes);
      const double each = job.time(contender, bytes, 1 + (256 << 10) / (bytes + (8 << 10)));
      iterations[contender] = static_cast<unsigned>(std::clamp(1e6 * seconds / each, 1.0, 1e6));
      findings["traffic"][size][contender] = job.traffic(contender, bytes);
    }
    for (unsigned round = 0; round < rounds; ++round) {
      std::ranges::shuffle(contenders, alike);
      for (const std::string& contender : contenders) {
        findings["samples"][size][contender].push_back(job.time(contender, bytes, iterations[contender]));
      }
    }
  }
  if (job.rank() == 0) std::cout << findings << '\n' << std::flush;
}

}  // namespace
}  // namespace hushring::perf

int main(int argc, char** argv) {
  using namespace hushring;
  MPI_Init(&argc, &argv);
  try {
    if (argc < 6) throw Error(Error::kUsage, "usage: allreduce TYPE ROUNDS SECONDS BYTES,... CONTENDER...");
    std::vector<size_t> sizes;
    for (const auto& text : split(argv[4], ',')) {
      sizes.push_back(parseSize(text).value_or(0));
      if (sizes.back() < 4 || sizes.back() > 1 << 30) throw Error(Error::kUsage, "sizes are from 4 to 1G");
    }
    perf::measure(argv[1] == std::string_view("int32"), std::stoul(argv[2]), std::stod(argv[3]), sizes,
                  {argv + 5, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "allreduce: " << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
