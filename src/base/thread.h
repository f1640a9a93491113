// Starting the library's own threads, detecting forks, and spinning.
#pragma once

#include <functional>
#include <thread>

namespace hushring {

// Starts a thread that takes none of the host process's signals. An exception that leaves `body` is logged.
std::thread startThread(const char* name, std::function<void()> body);

// Tells whether this process is a forked copy of the one that made the mark. Such a copy has none of our threads, and
// would repeat its parent's nonces.
class ForkMark {
 public:
  ForkMark();
  bool inherited() const noexcept;
  // Throws in a forked child. `what` names the parent's object, such as "communicator".
  void requireSameProcess(const char* what) const;

 private:
  unsigned forks_;
};

inline void cpuRelax() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace hushring
