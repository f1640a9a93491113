// A leash keeps one worker on the GPU: it is an end word, and what the host knows of it.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "kernels/device_engine.h"

namespace hushring::escort {

class Leashes;

class Leash {
 public:
  EndWord& word() const { return *word_; }

  // Lets the worker leave. Only the first call sets the word, since the worker clears it to say that it has gone.
  void release() noexcept;
  // Adds a holder.
  void share() noexcept { ++holders_; }
  // A holder's last use. The leash is handed out again once it has no holder and its worker has gone.
  void giveBack() noexcept { --holders_; }
  // For a leash whose worker was never launched.
  void giveBackUnused() noexcept;

 private:
  friend class Leashes;
  bool available() const noexcept;

  Leashes* pool_ = nullptr;
  EndWord* word_ = nullptr;
  std::atomic<uint8_t> holders_ = 0;
  std::atomic<bool> released_ = false;
};

class Leashes {
 public:
  // The words are pinned and zero.
  explicit Leashes(std::span<EndWord> words);

  // Throws if every leash is in use. For one thread at a time.
  Leash& take();
  // How many have been taken and not released.
  size_t holding() const noexcept { return holding_; }

 private:
  friend class Leash;

  std::vector<Leash> leashes_;
  size_t next_ = 0;
  std::atomic<size_t> holding_ = 0;
};

}  // namespace hushring::escort
