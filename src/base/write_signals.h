// Writing to a pipe with no reader, or past `ulimit -f`, raises a signal that kills the process.
#pragma once

#include <csignal>
#include <initializer_list>

namespace hushring {

// Within this object's scope, such a write only returns an error.
class WriteSignalsDropped {
 public:
  WriteSignalsDropped() {
    sigset_t pending;
    sigpending(&pending);
    sigemptyset(&ours_);
    for (const int signal : {SIGPIPE, SIGXFSZ}) {
      if (!sigismember(&pending, signal)) sigaddset(&ours_, signal);
    }
    pthread_sigmask(SIG_BLOCK, &ours_, &previous_);
  }
  WriteSignalsDropped(const WriteSignalsDropped&) = delete;
  WriteSignalsDropped& operator=(const WriteSignalsDropped&) = delete;
  ~WriteSignalsDropped() {
    const timespec atOnce{};
    sigtimedwait(&ours_, nullptr, &atOnce);
    pthread_sigmask(SIG_SETMASK, &previous_, nullptr);
  }

 private:
  sigset_t ours_{}, previous_{};
};

}  // namespace hushring
