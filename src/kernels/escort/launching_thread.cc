#include "kernels/escort/launching_thread.h"

#include <utility>

namespace hushring::escort {

void LaunchingThread::beforeLaunch(CommState& commState, cudaStream_t stream) noexcept {
  launching_ = &commState;
  commState.beforeLaunch(stream);
}

void LaunchingThread::afterLaunch() noexcept {
  CommState* const commState = std::exchange(launching_, nullptr);
  if (!commState) return;
  commState->afterLaunch();
  if (commState->state() == CommState::State::kIdle) return;
  // A non-blocking communicator's thread reports no API call, and behind a graph no posting either.
  if (!inApi_ && commState->escort().everCaptured()) return commState->signalEnd();
  CommState** link = &owed_;
  while (*link && *link != commState) link = &(*link)->nextOwed_;
  *link = commState;
}

void LaunchingThread::postedProxyWork() noexcept {
  if (!inApi_) signalEnds();
}

void LaunchingThread::leavesApi() noexcept {
  inApi_ = false;
  signalEnds();
}

void LaunchingThread::signalEnds() noexcept {
  while (CommState* const commState = owed_) {
    owed_ = std::exchange(commState->nextOwed_, nullptr);
    commState->signalEnd();
  }
}

}  // namespace hushring::escort
