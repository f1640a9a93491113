// The measurements behind `make bench`. They throw on failure. Only main.cc knows the command line and the JSON.
#pragma once

#include <ctime>
#include <map>
#include <string>
#include <vector>

namespace hushring::perf {

struct Options {
  std::vector<std::string> contenders;
  std::vector<size_t> sizes = {512 << 10};
  unsigned rounds = 9;
  double seconds = 0.15;     // for each contender in each round
  unsigned coresPerEnd = 1;  // 0 pins nothing
  unsigned gigabits = 0;     // a second; 0 is loopback
  unsigned rails = 1;        // such links, of which only the C API uses more than the first
};

struct Findings {
  std::map<size_t, std::map<std::string, std::vector<double>>> samples;  // by size and contender: one for each round
  std::map<std::string, std::string> facts;
};

// This machine cannot make the measurement, which is no fault of the product.
struct Unavailable : std::runtime_error {
  using runtime_error::runtime_error;
};

// Of the calling thread.
inline double cpuSeconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

// GB/s, one way.
Findings stream(const Options& options);
// Microseconds for half a round trip.
Findings pingPong(const Options& options);
// GB/s of one thread's CPU time.
Findings seal(const Options& options);
Findings open(const Options& options);
// Likewise, of the caller's elements.
Findings mask(const Options& options);

}  // namespace hushring::perf
