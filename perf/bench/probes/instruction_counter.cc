#include "probes/instruction_counter.h"

#include <link.h>
#include <ucontext.h>

#include <atomic>
#include <csignal>
#include <span>
#include <vector>

namespace hushring::perf {
namespace {

std::atomic<uint64_t> steps;
std::atomic<greg_t> lastAddress;
thread_local bool counting = false;

struct Range {
  uintptr_t begin, bytes;
  bool holds(uintptr_t address) const { return address - begin < bytes; }
};
std::vector<Range> leftOut;

void onStep(int, siginfo_t*, void* context) {
  const greg_t address = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP];
  for (const Range& range : leftOut) {
    if (range.holds(address)) return;
  }
  steps += lastAddress.exchange(address) != address;
}

// The CPU's trap flag. The stack pointer first moves past the red zone.
void setStepping(bool on) {
  asm volatile("sub $128, %%rsp; pushfq; andq $~0x100, (%%rsp); orq %0, (%%rsp); popfq; lea 128(%%rsp), %%rsp"
               :
               : "r"(on ? uint64_t{0x100} : 0)
               : "cc", "memory");
}

}  // namespace

uint64_t instructionsIn(const std::function<void()>& body) {
  struct sigaction handler{};
  handler.sa_sigaction = onStep;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGTRAP, &handler, nullptr);
  steps = 0;
  counting = true;
  setStepping(true);
  body();
  setStepping(false);
  counting = false;
  return steps;
}

void leaveOutModuleOf(void* function) {
  const auto visit = [](dl_phdr_info* module, size_t, void* address) {
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      const Range range{module->dlpi_addr + segment.p_vaddr, segment.p_memsz};
      if (segment.p_type == PT_LOAD && range.holds(reinterpret_cast<uintptr_t>(address))) leftOut.push_back(range);
    }
    return 0;
  };
  dl_iterate_phdr(visit, function);
}

void leaveOutInstructions(bool leaving) {
  if (counting) setStepping(!leaving);
}

}  // namespace hushring::perf
