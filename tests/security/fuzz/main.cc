// Under libFuzzer:  fuzzer --target=NAME [--seed-into=FOLDER] [--cpu-seconds=N] [LIBFUZZER'S ARGUMENTS]
// Without it:       fuzzer [NAME [INPUTS]], which mutates the seeds blindly, and the same way every time.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "security/fuzz/sandbox.h"
#include "security/fuzz/target.h"

using namespace hushring::fuzz;

namespace {

std::vector<Buffer> checkedSeeds(const Target& target) {
  std::vector<Buffer> seeds = target.seeds();
  for (size_t i = 0; i < seeds.size(); ++i) {
    if (!target.run(seeds[i])) fail("every seed is accepted", std::to_string(i).c_str());
  }
  for (const Buffer& finding : target.findings()) {
    if (target.run(finding)) fail("every earlier finding is refused");
  }
  return seeds;
}

}  // namespace

#ifdef WITH_LIBFUZZER

namespace {

const Target* chosen;

void writeSeeds(const std::string& folder) {
  unsigned number = 0;
  for (const Buffer& seed : checkedSeeds(*chosen)) {
    FILE* const file = std::fopen((folder + "/seed-" + std::to_string(number++)).c_str(), "w");
    if (!file || std::fwrite(seed.data(), seed.size(), 1, file) != 1 || std::fclose(file)) fail("seeds are written");
  }
}

// libFuzzer's own limit is in wall time, so a busy machine would fuzz less. SIGUSR1 makes it report and leave.
void stopAfter(long cpuSeconds) {
  sigevent event{};
  event.sigev_signo = SIGUSR1;
  event.sigev_notify = SIGEV_SIGNAL;
  const itimerspec once{.it_value = {cpuSeconds}};
  timer_t timer{};
  if (timer_create(CLOCK_PROCESS_CPUTIME_ID, &event, &timer) || timer_settime(timer, TIMER_ABSTIME, &once, nullptr)) {
    fail("there is a timer");
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  for (const std::string_view argument : std::span(*arguments, *count)) {
    const std::string value(argument.substr(argument.find('=') + 1));
    for (const Target& target : targets()) {
      if (argument.starts_with("--target=") && target.name == value) chosen = &target;
    }
    if (chosen && argument.starts_with("--seed-into=")) writeSeeds(value);
    if (argument.starts_with("--cpu-seconds=")) stopAfter(std::stol(value));
  }
  if (chosen) return 0;
  std::fputs("the first argument must be --target= and one of:\n", stderr);
  for (const Target& target : targets()) std::puts(target.name);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  chosen->run({bytes, count});
  return 0;
}

#else

namespace {

void mutate(Buffer& bytes, const Buffer& other) {
  const auto below = [](size_t limit) { return static_cast<size_t>(lrand48()) % limit; };
  const size_t at = below(bytes.size()), from = below(other.size());
  constexpr uint8_t kEdges[] = {0, 1, 2, 0x7F, 0x80, 0xF0, 0xF8, 0xFF, '9', '-'};
  switch (below(6)) {
    case 0:
      bytes[at] ^= 1 << below(8);
      break;
    case 1:
      bytes[at] = kEdges[below(sizeof kEdges)];
      break;
    case 2:
      bytes[at] += below(2) ? 1 : -1;
      break;
    case 3:
      bytes[at] = below(256);
      break;
    case 4:
      bytes.insert(bytes.begin() + at, other.begin() + from, other.begin() + from + below(other.size() - from));
      break;
    default:
      bytes.erase(bytes.begin() + at, bytes.begin() + at + below(bytes.size() - at));
  }
}

}  // namespace

int main(int count, char** arguments) {
  const unsigned long inputs = count > 2 ? std::strtoul(arguments[2], nullptr, 10) : 1000;
  for (const Target& target : targets()) {
    if (count > 1 && std::string_view(target.name) != arguments[1]) continue;
    std::printf("%s: ", target.name);
    std::fflush(stdout);
    srand48(1);
    const std::vector<Buffer> seeds = checkedSeeds(target);
    unsigned long accepted = 0;
    for (unsigned long i = 0; i < inputs; ++i) {
      Buffer bytes = seeds[i % seeds.size()];
      for (unsigned long changes = 0; changes <= i / seeds.size() % 3; ++changes) {
        mutate(bytes, seeds[lrand48() % seeds.size()]);
      }
      accepted += target.run(bytes);
    }
    std::printf("%zu seeds, %lu inputs, %lu accepted\n", seeds.size(), inputs, accepted);
    if (accepted == 0 || accepted == inputs) fail("some inputs are accepted and some are refused");
  }
}

#endif
