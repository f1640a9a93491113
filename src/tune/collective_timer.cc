#include "tune/collective_timer.h"

#include <deque>

#include "kernels/cuda_handles.h"
#include "tune/stopwatch.h"

namespace hushring::tuning {
namespace {

std::shared_ptr<uint8_t> zeros(OnDemandGpu* gpu, uint64_t bytes) {
  if (!gpu) {
    const auto memory = std::make_shared<std::vector<uint8_t>>(bytes);
    return {memory, memory->data()};
  }
  std::shared_ptr<uint8_t> memory = gpu->allocate(bytes);
  checkCuda(cudaMemset(memory.get(), 0, bytes), "clearing a buffer");
  checkCuda(cudaStreamSynchronize(nullptr), "clearing a buffer");
  return memory;
}

// The ranks among which this one exchanges, itself included, or none if it sits out.
std::vector<uint32_t> circleOf(CollectiveTimer::Among among, const Layout& layout, uint32_t rank) {
  using enum CollectiveTimer::Among;
  const std::vector<uint32_t>& neighbours = layout.members(layout.nodeOf(rank));
  if (among == kNode) return neighbours;
  const size_t rail = std::ranges::find(neighbours, rank) - neighbours.begin();
  std::vector<uint32_t> circle;
  if (rail >= (among == kOneRail ? 1 : layout.smallestNode())) return circle;
  for (uint32_t node = 0; node < layout.nodes(); ++node) circle.push_back(layout.members(node)[rail]);
  return circle;
}

void requireSuccess(const Operation& operation) {
  if (operation.error) throw Error(*operation.error);
}

}  // namespace

CollectiveTimer::CollectiveTimer(Communicator& communicator, OnDemandGpu* gpu, uint64_t mostBytes, Effort effort)
    : communicator_(communicator),
      gpu_(gpu),
      effort_(effort),
      input_(zeros(gpu, mostBytes)),
      output_(zeros(gpu, mostBytes)) {}

double CollectiveTimer::exchange(Among among, uint32_t peers, uint32_t messages, uint64_t bytes) {
  const std::vector<uint32_t> circle = circleOf(among, communicator_.layout(), communicator_.rank());
  const size_t size = circle.size(), own = std::ranges::find(circle, communicator_.rank()) - circle.begin();
  std::deque<Operation> operations;
  for (uint32_t i = 0; size > peers && i < messages; ++i) {
    for (const bool sends : {false, true}) {
      Operation& operation = operations.emplace_back();
      const size_t distance = 1 + i % peers;
      operation.kind = sends ? Operation::Kind::kSend : Operation::Kind::kReceive;
      operation.route = {circle[(own + (sends ? distance : size - distance)) % size], 0};
      operation.message = {(sends ? input_ : output_).get() + i * bytes, bytes, gpu_ != nullptr};
    }
  }
  return race({[&] {
    // A start throws only once the communicator has failed, and then nothing is pending.
    for (Operation& operation : operations) communicator_.start(operation);
    for (const Operation& operation : operations) communicator_.wait(operation);
    std::ranges::for_each(operations, requireSuccess);
  }})[0];
}

double CollectiveTimer::addition(uint64_t bytes) {
  const Arithmetic sum{.kind = Arithmetic::Kind::kCombine,
                       .type = DataType::kFloat32,
                       .to = output_.get(),
                       .left = input_.get(),
                       .right = output_.get(),
                       .bytes = bytes};
  if (!gpu_) return race({[&] { computeOnHost(sum); }})[0];
  Engine& engine = *gpu_->workspace().device;
  return race({[&] {
    std::optional<Engine::Ticket> ticket;
    while (!ticket) ticket = engine.compute(sum);
    spinUntil([&] { return engine.poll(*ticket) != Engine::Outcome::kPending; });
  }})[0];
}

std::vector<double> CollectiveTimer::allreduces(uint64_t bytes, const std::vector<Method>& methods) {
  std::vector<Body> bodies;
  for (const Method& method : methods) {
    const Call call{
        .problem = {Collective::kAllreduce, bytes / sizeof(float)}, .type = DataType::kFloat32, .method = method};
    bodies.emplace_back([this, call] { run(call, {input_.get(), output_.get(), gpu_ != nullptr}); });
  }
  return race(bodies);
}

std::vector<double> CollectiveTimer::race(const std::vector<Body>& bodies) {
  // A body's first run makes its connections and its scratch.
  std::vector<double> quickest;
  quickest.reserve(bodies.size());
  for (const Body& body : bodies) {
    const double first = batch(body, 1);
    quickest.push_back(first > 10 * effort_.batchMicroseconds ? first : std::min(first, batch(body, 2)));
  }

  std::vector<std::vector<double>> samples(bodies.size());
  std::vector<double> medians(bodies.size());
  for (unsigned round = 0; round < effort_.rounds; ++round) {
    const double hopeless = std::ranges::min(medians) * (1 + 1.0 / std::max(round, 1U));
    for (size_t i = 0; i < bodies.size(); ++i) {
      if (round > 0 && quickest[i] > hopeless) continue;
      samples[i].push_back(
          batch(bodies[i], static_cast<unsigned>(std::clamp(effort_.batchMicroseconds / quickest[i], 1.0, 1e4))));
      quickest[i] = std::min(quickest[i], samples[i].back());
      medians[i] = median(samples[i]);
    }
  }
  return medians;
}

double CollectiveTimer::batch(const Body& body, unsigned iterations) {
  greatest(0);  // as a barrier
  const Stopwatch watch;
  for (unsigned i = 0; i < iterations; ++i) body();
  return greatest(std::max(watch.microseconds() / iterations, 1e-3));
}

double CollectiveTimer::greatest(double ours) {
  auto* const place = reinterpret_cast<uint8_t*>(&ours);
  run({{Collective::kAllreduce, 1}, DataType::kFloat64, ReduceOp::kMax}, {place, place, false});
  return ours;
}

void CollectiveTimer::run(const Call& call, const CallBuffers& buffers) {
  Operation operation;
  operation.buffers = buffers;
  operation.program = communicator_.planner().prepare(call, buffers);
  communicator_.run(operation);
  requireSuccess(operation);
}

}  // namespace hushring::tuning
