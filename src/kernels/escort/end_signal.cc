#include "kernels/escort/end_signal.h"

namespace hushring::escort {

void EndSignal::release() noexcept {
  if (released_.exchange(true)) return;
  std::atomic_ref(word_->ended).store(1, std::memory_order_release);
  --pool_->holding_;
}

void EndSignal::giveBackUnused() noexcept {
  --pool_->holding_;
  giveBack();
}

bool EndSignal::available() const noexcept {
  return holders_ == 0 && std::atomic_ref(word_->ended).load(std::memory_order_acquire) == 0;
}

EndSignals::EndSignals(std::span<EndWord> words) : signals_(words.size()) {
  for (size_t i = 0; i < words.size(); ++i) {
    signals_[i].pool_ = this;
    signals_[i].word_ = &words[i];
  }
}

// Workers exit roughly in order, so the next signal in the ring is nearly always free.
EndSignal& EndSignals::take() {
  for (size_t tried = 0; tried < signals_.size(); ++tried) {
    EndSignal& endSignal = signals_[next_];
    next_ = (next_ + 1) % signals_.size();
    if (!endSignal.available()) continue;
    endSignal.holders_ = 1;
    endSignal.released_ = false;
    ++holding_;
    return endSignal;
  }
  throw Error(Error::kSystem, "more than ", signals_.size(), " NCCL launches are unfinished on one GPU");
}

}  // namespace hushring::escort
