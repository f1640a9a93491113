#include "plugin/collnet/leader.h"

#include <algorithm>

#include "base/counters.h"
#include "plugin/collnet/inner_collnet.h"

namespace hushring::plugin {

// NCCL's `rank` is the node's number, and its handles are in another order. So a member finds its rank by searching the
// table for its own row.
Identity Leader::identify(PendingGroup& pending, const MemberTable& table) {
  const Member::Encoded own = pending.local.row.encode();
  if (const auto found = std::ranges::count(table, own); found != 1) {
    throw Error(Error::kUsage, "this rank's own handle is among those of its group ", found, " times");
  }
  pending.identity.rank = std::ranges::find(table, own) - table.begin();
  pending.identity.ranks = table.size();
  return std::move(pending.identity);
}

Leader::Leader(PendingGroup pending, const MemberTable& table)
    : gpu_(pending.gpu),
      communicator_([&] {
        Identity identity = identify(pending, table);  // before the local member moves
        // One collective at a time with an inner CollNet: its group takes calls in one order, and a switch has few
        // groups to give.
        const unsigned concurrency = pending.local.row.hear.innerCollNet ? 1 : kCollectiveLanes;
        return Communicator(
            std::move(identity), std::move(pending.local), table, pending.workspace, gpu_ ? &scratch_ : nullptr,
            {.concurrency = concurrency, .sliceBytes = SizeClasses::kSliceBytes, .polledByCaller = true});
      }()),
      classes_(communicator_.planner(), communicator_.algorithm(), communicator_.layout(), communicator_.rank()) {
  communicator_.reserve(classes_.scratchBytes(), false);
  if (gpu_) {
    escort_ = nccl::escortKernels(*gpu_, pending.commId, pending.interface, pending.rate);
    communicator_.reserve(classes_.scratchBytes(), true);
  }
  scratch_.endSetUp();
  if (communicator_.hearSettings().innerCollNet && communicator_.ranks() > 1) {
    joinInnerCollNet(communicator_, settings().innerCollNet, pending.commId, pending.device);
  }
}

bool Leader::declines(const Region& region) {
  const std::lock_guard lock(mutex_);
  return ncclBuffer_.registersProgramMemory(region.data) && region.onDevice;
}

Leader::Request* Leader::allreduce(const Region& from, const void* input, const Region& to, void* output, size_t count,
                                   DataType type, ReduceOp op) {
  const std::lock_guard lock(mutex_);
  const auto request = std::ranges::find(requests_, nullptr, &Request::leader);
  if (request == requests_.end()) return nullptr;

  // Kernels can reach NCCL's host buffers too.
  Operation& operation = request->operation;
  operation.buffers = {static_cast<const uint8_t*>(input), static_cast<uint8_t*>(output), from.onDevice || to.onDevice};
  Call& call = classes_.callFor(count, type, op);
  // NCCL pads with stale data, which must not decide a real element's exponent.
  call.masking = communicator_.masking(call, {.floats = hear::Options::Floats::kOwnExponents});
  call.skipsNan = true;
  operation.program = communicator_.planner().prepare(call, operation.buffers);
  communicator_.start(operation);
  request->leader = this;
  request->from = from;
  request->to = to;
  return &*request;
}

std::optional<uint64_t> Leader::test(Request& request) {
  const Operation& operation = request.operation;
  if (!communicator_.test(operation)) return std::nullopt;
  if (operation.error) throw Error(*operation.error);
  count(Counter::kCollnetAllreduces);
  const std::lock_guard lock(mutex_);
  request.leader = nullptr;
  return operation.program->call.problem.count * sizeOf(operation.program->call.type);
}

// Regions are compared by value: NCCL registers its buffer once for each channel, and frees it after withdrawing the
// first.
void Leader::withdraw(const Region& region) {
  const std::lock_guard lock(mutex_);
  const auto uses = [&](const Request& request) {
    return request.operation.pending() && (request.from == region || request.to == region);
  };
  if (std::ranges::any_of(requests_, uses)) {
    communicator_.abort({Error::kUsage, "a buffer was deregistered during an allreduce, as in an abort"});
  }
}

}  // namespace hushring::plugin
