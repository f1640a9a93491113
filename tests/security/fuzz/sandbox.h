// The world that the targets run in. The linker sends the library's calls for sockets, names, randomness and time here.
//
// There is no network. A socket is a local one that is named after this process and the address, so a connection can
// reach only a listener of this process. No name is looked up. The clock moves only when a target says so or the
// library waits, so a time-out costs nothing and load causes none.
#pragma once

#include <chrono>
#include <functional>

namespace hushring::fuzz {

inline constexpr std::chrono::milliseconds kTimeout(800), kStep = kTimeout / 32;

// Starts the random bytes and the ports again, so that an input always does the same.
void resetSandbox();

void passTime(std::chrono::milliseconds time);

// While it lives, each wait of this thread passes one step of time and runs the peer instead.
class WhileWaiting {
 public:
  explicit WhileWaiting(std::function<void()> peer);
  WhileWaiting(const WhileWaiting&) = delete;
  ~WhileWaiting();

  // Reports a hang after many time-outs.
  void wait();

 private:
  std::function<void()> peer_;
  std::chrono::milliseconds waited_{};
};

// Ends the process as a finding.
[[noreturn]] void fail(const char* property, const char* detail = "");

}  // namespace hushring::fuzz
