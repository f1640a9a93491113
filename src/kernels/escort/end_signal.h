// An end signal tells one worker when it may exit. It pairs an EndWord with the host's reference count for it.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "kernels/device_engine.h"

namespace hushring::escort {

class EndSignals;

class EndSignal {
 public:
  EndWord& word() const { return *word_; }

  // Lets the worker leave. Only the first call sets the word, since the worker clears it to say that it has gone.
  void release() noexcept;
  // Adds a holder.
  void share() noexcept { ++holders_; }
  // Drops a holder. The signal is reused once it has no holder and its worker has exited.
  void giveBack() noexcept { --holders_; }
  // Returns a signal whose worker was never launched.
  void giveBackUnused() noexcept;

 private:
  friend class EndSignals;
  bool available() const noexcept;

  EndSignals* pool_ = nullptr;
  EndWord* word_ = nullptr;
  std::atomic<uint8_t> holders_ = 0;
  std::atomic<bool> released_ = false;
};

class EndSignals {
 public:
  // The words are pinned and zero.
  explicit EndSignals(std::span<EndWord> words);

  // Throws if every end signal is in use. For one thread at a time.
  EndSignal& take();
  // How many have been taken and not released.
  size_t holding() const noexcept { return holding_; }

 private:
  friend class EndSignal;

  std::vector<EndSignal> signals_;
  size_t next_ = 0;
  std::atomic<size_t> holding_ = 0;
};

}  // namespace hushring::escort
