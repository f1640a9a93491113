// Each call describes an operation, and then runs it to its end, starts it, or keeps it for later.
#include "api/handles.h"

using namespace hushring;
using namespace hushring::api;

namespace {

// Whether the buffers are on the communicator's GPU. Null pointers count as either.
bool onDevice(const hushring_comm& comm, const void* first, const void* second = nullptr) {
  const auto holder = [&](const void* pointer) -> std::optional<int> {
    try {
      return gpuHolding(pointer);
    } catch (const Error&) {
      if (comm.gpu) throw;
      return std::nullopt;  // a communicator without a GPU keeps working after CUDA has shut down
    }
  };
  const std::optional<int> device = holder(first ? first : second);
  if (first && second && first != second && holder(second) != device) {
    throw Error(Error::kUsage, "the input and the output must both be on the host, or both on one GPU");
  }
  if (device && (!comm.gpu || comm.gpu->device() != *device)) {
    throw Error(Error::kUsage, "a buffer is on GPU ", *device, ", but the communicator was created with device ",
                comm.gpu ? comm.gpu->device() : -1);
  }
  return device.has_value();
}

void orderAfter(hushring_stream stream, OnDemandGpu* gpu, Operation& operation) {
  const bool ordered = stream || operation.message.onDevice || operation.buffers.onDevice;
  if (ordered && !gpu)
    throw Error(Error::kUsage, "a stream was given, but the communicator was created with no device");
  operation.ready = ordered ? gpu->after(stream) : nullptr;
}

auto transfer(Operation::Kind kind, const void* data, uint64_t bytes, int peer, int lane) {
  return [=](hushring_comm& comm, Operation& operation) {
    if (lane < 0 || lane >= HUSHRING_LANES) {
      throw Error(Error::kUsage, "the lane is ", lane, ", but must be from 0 to ", HUSHRING_LANES - 1);
    }
    static_assert(HUSHRING_LANES == kUserLanes);
    operation.kind = kind;
    operation.route = {static_cast<uint32_t>(peer), static_cast<uint16_t>(lane)};
    operation.message = {static_cast<uint8_t*>(const_cast<void*>(data)), bytes, onDevice(comm, data)};
  };
}

auto tagged(Operation::Kind kind, const void* data, uint64_t bytes, int peer, int lane, uint64_t tag, int* source) {
  return [=](hushring_comm& comm, Operation& operation) {
    operation.fromAnyPeer = kind == Operation::Kind::kReceive && peer == HUSHRING_ANY_PEER;
    transfer(kind, data, bytes, operation.fromAnyPeer ? 0 : peer, lane)(comm, operation);
    operation.tag = tag;
    operation.source = source;
  };
}

// The elements of a collective: one count in all or for every rank, or an array with each rank's.
struct Counts {
  uint64_t each = 0;
  std::optional<const uint64_t*> array;
};

auto collective(Collective which, const void* input, void* output, Counts counts, int type, int op = HUSHRING_SUM,
                int root = 0) {
  return [=](hushring_comm& comm, Operation& operation) {
    if (type < 0 || type >= static_cast<int>(kDataTypes)) throw Error(Error::kUsage, "there is no type ", type);
    if (op < 0 || op >= static_cast<int>(kReduceOps)) throw Error(Error::kUsage, "there is no operation ", op);
    Communicator& communicator = *comm.communicator;
    Call call{{.collective = which, .root = static_cast<uint32_t>(root)},
              static_cast<DataType>(type),
              static_cast<ReduceOp>(op),
              which == Collective::kAllreduce ? comm.algorithm.load() : Algorithm::kAuto};
    if (counts.array) {
      const uint64_t* const first = &required(*counts.array, "counts");
      call.problem.counts.assign(first, first + communicator.ranks());
    } else if (which == Collective::kReduceScatter || which == Collective::kAllgather) {
      call.problem.counts.assign(communicator.ranks(), counts.each);
    } else {
      call.problem.count = counts.each;
    }
    if (const auto options = comm.masking.load().options(); options && which == Collective::kAllreduce) {
      call.masking = communicator.masking(call, *options);
    }
    const void* read = which == Collective::kBroadcast && call.problem.root != communicator.rank() ? output : input;
    void* written = output;
    // An empty block may point just past its buffer, where there is other memory or none.
    if (!call.problem.counts.empty() && call.problem.counts[communicator.rank()] == 0) {
      if (which == Collective::kAllgather) read = nullptr;
      if (which == Collective::kReduceScatter) written = nullptr;
    }
    operation.buffers = {static_cast<const uint8_t*>(read), static_cast<uint8_t*>(written),
                         onDevice(comm, read, written)};
    operation.program = communicator.planner().prepare(call, operation.buffers);
  };
}

void report(const Operation& operation, uint64_t* bytes) {
  if (operation.error) throw Error(*operation.error);
  if (bytes) *bytes = operation.bytes;
}

template <class Describe>
hushring_status run(hushring_comm* comm, Describe describe, hushring_stream stream, uint64_t* bytes = nullptr) {
  return guarded([&] {
    Operation operation;
    describe(required(comm, "comm"), operation);
    orderAfter(stream, comm->gpu, operation);
    comm->communicator->run(operation);
    report(operation, bytes);
  });
}

// Without a stream, this makes a persistent request and does not start it.
template <class Describe>
hushring_status start(hushring_comm* comm, Describe describe, std::optional<hushring_stream> stream,
                      hushring_request** request) {
  return guarded([&] {
    required(request, "request") = nullptr;
    auto created = std::make_unique<hushring_request>();
    describe(required(comm, "comm"), created->operation);
    created->communicator = comm->communicator;
    created->gpu = comm->gpu;
    created->persistent = !stream;
    if (stream) {
      orderAfter(*stream, comm->gpu, created->operation);
      comm->communicator->start(created->operation);
    }
    *request = created.release();
  });
}

void conclude(hushring_request*& request, uint64_t* bytes) {
  const Operation& operation = request->operation;
  const std::unique_ptr<hushring_request> ending(request->persistent ? nullptr : std::exchange(request, nullptr));
  report(operation, bytes);
}

constexpr auto kSend = Operation::Kind::kSend, kReceive = Operation::Kind::kReceive;
using enum Collective;

}  // namespace

hushring_status hushring_test(hushring_request** request, int* done, uint64_t* bytes) {
  return guarded([&] {
    required(done, "done") = 0;
    if (bytes) *bytes = 0;
    if (hushring_request* const running = required(request, "request")) {
      const std::shared_ptr<Communicator> communicator = running->communicator.lock();
      if (communicator && !communicator->test(running->operation)) return;
    }
    *done = 1;
    if (*request) conclude(*request, bytes);
  });
}

hushring_status hushring_wait(hushring_request** request, uint64_t* bytes) {
  return guarded([&] {
    if (bytes) *bytes = 0;
    if (!required(request, "request")) return;
    if (const auto communicator = (*request)->communicator.lock()) communicator->wait((*request)->operation);
    conclude(*request, bytes);
  });
}

hushring_status hushring_start(hushring_request* request, hushring_stream stream) {
  return guarded([&] {
    if (!required(request, "request").persistent) throw Error(Error::kUsage, "the request is not persistent");
    if (request->operation.pending()) throw Error(Error::kUsage, "the request is already running");
    const std::shared_ptr<Communicator> communicator = request->communicator.lock();
    if (!communicator) throw Error(Error::kUsage, "the request's communicator has been destroyed");
    orderAfter(stream, request->gpu, request->operation);
    communicator->start(request->operation);
  });
}

hushring_status hushring_request_free(hushring_request** request) {
  return guarded([&] {
    if (required(request, "request") && (*request)->operation.pending()) {
      throw Error(Error::kUsage, "the request is still running: wait for it, or abort its communicator");
    }
    delete std::exchange(*request, nullptr);
  });
}

hushring_status hushring_send(hushring_comm* comm, const void* data, uint64_t bytes, int peer, int lane,
                              hushring_stream stream) {
  return run(comm, transfer(kSend, data, bytes, peer, lane), stream);
}

hushring_status hushring_isend(hushring_comm* comm, const void* data, uint64_t bytes, int peer, int lane,
                               hushring_stream stream, hushring_request** request) {
  return start(comm, transfer(kSend, data, bytes, peer, lane), stream, request);
}

hushring_status hushring_recv(hushring_comm* comm, void* data, uint64_t capacity, int peer, int lane,
                              hushring_stream stream, uint64_t* bytes) {
  return run(comm, transfer(kReceive, data, capacity, peer, lane), stream, bytes);
}

hushring_status hushring_irecv(hushring_comm* comm, void* data, uint64_t capacity, int peer, int lane,
                               hushring_stream stream, hushring_request** request) {
  return start(comm, transfer(kReceive, data, capacity, peer, lane), stream, request);
}

hushring_status hushring_isend_tagged(hushring_comm* comm, const void* data, uint64_t bytes, int peer, int lane,
                                      uint64_t tag, hushring_stream stream, hushring_request** request) {
  return start(comm, tagged(kSend, data, bytes, peer, lane, tag, nullptr), stream, request);
}

hushring_status hushring_irecv_tagged(hushring_comm* comm, void* data, uint64_t capacity, int peer, int lane,
                                      uint64_t tag, int* source, hushring_stream stream, hushring_request** request) {
  return start(comm, tagged(kReceive, data, capacity, peer, lane, tag, source), stream, request);
}

hushring_status hushring_allreduce(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                   hushring_type type, hushring_op op, hushring_stream stream) {
  return run(comm, collective(kAllreduce, input, output, {count}, type, op), stream);
}

hushring_status hushring_iallreduce(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                    hushring_type type, hushring_op op, hushring_stream stream,
                                    hushring_request** request) {
  return start(comm, collective(kAllreduce, input, output, {count}, type, op), stream, request);
}

hushring_status hushring_reduce_scatter(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                        hushring_type type, hushring_op op, hushring_stream stream) {
  return run(comm, collective(kReduceScatter, input, output, {count}, type, op), stream);
}

hushring_status hushring_ireduce_scatter(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                         hushring_type type, hushring_op op, hushring_stream stream,
                                         hushring_request** request) {
  return start(comm, collective(kReduceScatter, input, output, {count}, type, op), stream, request);
}

hushring_status hushring_reduce_scatterv(hushring_comm* comm, const void* input, void* output, const uint64_t* counts,
                                         hushring_type type, hushring_op op, hushring_stream stream) {
  return run(comm, collective(kReduceScatter, input, output, {.array = counts}, type, op), stream);
}

hushring_status hushring_ireduce_scatterv(hushring_comm* comm, const void* input, void* output, const uint64_t* counts,
                                          hushring_type type, hushring_op op, hushring_stream stream,
                                          hushring_request** request) {
  return start(comm, collective(kReduceScatter, input, output, {.array = counts}, type, op), stream, request);
}

hushring_status hushring_allgather(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                   hushring_type type, hushring_stream stream) {
  return run(comm, collective(kAllgather, input, output, {count}, type), stream);
}

hushring_status hushring_iallgather(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                    hushring_type type, hushring_stream stream, hushring_request** request) {
  return start(comm, collective(kAllgather, input, output, {count}, type), stream, request);
}

hushring_status hushring_allgatherv(hushring_comm* comm, const void* input, void* output, const uint64_t* counts,
                                    hushring_type type, hushring_stream stream) {
  return run(comm, collective(kAllgather, input, output, {.array = counts}, type), stream);
}

hushring_status hushring_iallgatherv(hushring_comm* comm, const void* input, void* output, const uint64_t* counts,
                                     hushring_type type, hushring_stream stream, hushring_request** request) {
  return start(comm, collective(kAllgather, input, output, {.array = counts}, type), stream, request);
}

hushring_status hushring_broadcast(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                   hushring_type type, int root, hushring_stream stream) {
  return run(comm, collective(kBroadcast, input, output, {count}, type, HUSHRING_SUM, root), stream);
}

hushring_status hushring_ibroadcast(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                    hushring_type type, int root, hushring_stream stream, hushring_request** request) {
  return start(comm, collective(kBroadcast, input, output, {count}, type, HUSHRING_SUM, root), stream, request);
}

hushring_status hushring_barrier(hushring_comm* comm) {
  return run(comm, collective(kBarrier, nullptr, nullptr, {}, HUSHRING_UINT8), nullptr);
}

hushring_status hushring_ibarrier(hushring_comm* comm, hushring_request** request) {
  return start(comm, collective(kBarrier, nullptr, nullptr, {}, HUSHRING_UINT8), hushring_stream(), request);
}

hushring_status hushring_allreduce_init(hushring_comm* comm, const void* input, void* output, uint64_t count,
                                        hushring_type type, hushring_op op, hushring_request** request) {
  return start(comm, collective(kAllreduce, input, output, {count}, type, op), std::nullopt, request);
}
