#include "coll/group/backoff.h"

#include <thread>
#include <utility>

namespace hushring {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpin = 1ms;
constexpr std::chrono::nanoseconds kLongestSleep = 2ms;

}  // namespace

void Backoff::pause() {
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(progress_, threadProgress) != threadProgress) {
    quietSince_ = now;
  } else if (now - quietSince_ < kSpin) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min((now - quietSince_) / 32, kLongestSleep));
  }
}

}  // namespace hushring
