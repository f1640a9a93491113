// A sender's kernel ends as soon as its data is in NCCL's buffer, maybe before the plugin has heard of it.
#include <thread>

#include "gpu/escort/hazards/scenario.h"
#include "gpu/escort/hazards/taps.h"

namespace hazards {
namespace {

// Rank 0 makes no further CUDA call once its kernel has ended.
void oneWay(Rank& r, bool lateReceiver, const Rank::Step& enqueue) {
  r.warmUp(enqueue);
  if (r.rank == 0) {
    holdBackSends(kLateness);
    enqueue();
    OK(cudaDeviceSynchronize());
  }
  if (lateReceiver) r.barrier();
  if (r.rank == 1) {
    if (lateReceiver) std::this_thread::sleep_for(2 * kLateness);
    enqueue();
    r.copyAndExpectInputOf(0);
  }
  r.barrier();
}

template <bool kLateReceiver>
void send(Rank& r) {
  oneWay(r, kLateReceiver, [&] { r.rank == 0 ? r.send(r.in, 1, r.world) : r.receive(0, r.world); });
}

template <bool kLateReceiver>
void broadcast(Rank& r) {
  oneWay(r, kLateReceiver, [&] { r.broadcast(); });
}

// Rank 0 blocks behind a kernel of another communicator, which depends on its send.
void sendThenReply(Rank& r) {
  ncclComm_t second = r.split();
  if (r.rank == 0) holdBackSends(kLateness);
  r.start(1, [&] {
    r.rank == 0 ? r.send(r.in, 1, r.world) : r.receive(0, r.world);
    r.rank == 0 ? r.receive(1, second) : r.send(r.out, 0, second);
  });
  r.copyAndExpectInputOf(0);
}

// The same, but that communicator never leaves the node: the data goes from rank 0 to 2 to 1, and back to 0.
void sendThenLocalReply(Rank& r) {
  ncclComm_t node = r.split(r.rank / r.ranksPerNode);
  if (r.rank == 0) holdBackSends(kLateness);
  r.start(2, [&] {
    if (r.rank == 0) r.send(r.in, 2, r.world), r.receive(1, node);
    if (r.rank == 2) r.receive(0, r.world), r.send(r.out, 1, r.world);
    if (r.rank == 1) r.receive(2, r.world), r.send(r.out, 0, node);
  });
  if (r.rank != 3) r.copyAndExpectInputOf(0);
}

}  // namespace

Scenarios lateSendScenarios() {
  return {
      {"send", send<false>},
      {"send_late_receiver", send<true>},
      {"broadcast", broadcast<false>},
      {"broadcast_late_receiver", broadcast<true>},
      {"send_then_reply", sendThenReply},
      {"send_then_local_reply", sendThenLocalReply, {}, 2, 2},
  };
}

}  // namespace hazards
