#include "kernels/escort/launching_thread.h"

#include <utility>

namespace hushring::escort {

void LaunchingThread::beforeLaunch(Lane& lane, cudaStream_t stream) noexcept {
  launching_ = &lane;
  lane.beforeLaunch(stream);
}

void LaunchingThread::afterLaunch() noexcept {
  Lane* const lane = std::exchange(launching_, nullptr);
  if (!lane) return;
  lane->afterLaunch();
  if (lane->state() == Lane::State::kIdle) return;
  // A non-blocking communicator's thread reports no API call, and behind a graph no posting either.
  if (!inApi_ && lane->escort().everCaptured()) return lane->signalEnd();
  Lane** link = &owed_;
  while (*link && *link != lane) link = &(*link)->nextOwed_;
  *link = lane;
}

void LaunchingThread::postedProxyWork() noexcept {
  if (!inApi_) signalEnds();
}

void LaunchingThread::leavesApi() noexcept {
  inApi_ = false;
  signalEnds();
}

void LaunchingThread::signalEnds() noexcept {
  while (Lane* const lane = owed_) {
    owed_ = std::exchange(lane->nextOwed_, nullptr);
    lane->signalEnd();
  }
}

}  // namespace hushring::escort
