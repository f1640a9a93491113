// Two parties train a secret-shared network on several GPUs each, with triples from a dealer. See docs/guide/mpc.md.
#include <chrono>

#include "pipeline.cuh"

namespace {

// Rounding moves a weight by about 2^-16 for each microbatch.
constexpr double kToleranceForEachStep = 4. * kMicrobatches / (1 << kFractionBits);

// Runs every layer on every stage's GPU, messages included, on zeros.
Times measure(const std::vector<Stage>& stages, const Problem& problem) {
  Times times(stages.size(), std::vector<Microseconds>(kLayers));
  inParallel(stages.size(), [&](int s) {
    const Stage& stage = stages[s];
    stage.select();
    const auto time = [&](auto work) -> long {
      const auto start = std::chrono::steady_clock::now();
      work();
      stage.synchronize();
      return (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1);
    };
    // Layer 0 goes twice, since the first turn makes the connections and loads the kernels.
    for (int turn = -1; turn < kLayers; ++turn) {
      const int l = std::max(turn, 0);
      Layer layer(stage, l, problem.weights[l]);
      Matrix x = stage.input(0, Values(kRows * kWidths[l]), kWidths[l]);
      times[s][l].forward = time([&] { x = layer.forward(0, x); });
      times[s][l].backward = time([&] { layer.backward(0, x); });
    }
  });
  return times;
}

// The parties' clocks differ and their splits must not, so party 0 decides.
Split agreeOnSplit(mpc::Party& party, const Times& times) {
  Split split = bestSplit(times, kMicrobatches);
  auto message = mpc::buffer(party.lane(), split.data(), split.size());
  party.number() == 0 ? message.transmit(1) : message.receive(0);
  message.join();
  if (split.front() != 0 || split.back() != kLayers || !std::is_sorted(split.begin(), split.end())) {
    throw std::runtime_error("party 0 chose an impossible split");
  }
  for (size_t s = 0; s < times.size(); ++s) {
    std::printf("stage %zu has layers %d to %d; forward/backward microseconds of all:", s, split[s], split[s + 1] - 1);
    for (const Microseconds& layer : times[s]) std::printf(" %ld/%ld", layer.forward, layer.backward);
    std::printf("\n");
  }
  return split;
}

bool matchesPlaintext(const Problem& problem, const Weights& trained, int steps) {
  const Weights expected = problem.trainInPlaintext(steps);
  double worst = 0;
  for (int l = 0; l < kLayers; ++l) {
    for (size_t i = 0; i < trained[l].size(); ++i) worst = std::max(worst, std::abs(trained[l][i] - expected[l][i]));
  }
  const bool matches = worst <= steps * kToleranceForEachStep;
  std::printf("loss %.5f before, %.5f after %d steps, and %.5f in plaintext\n", problem.loss(problem.weights),
              problem.loss(trained), steps, problem.loss(expected));
  std::printf("the weights %s those of plaintext training: the largest difference is %.6f\n",
              matches ? "match" : "DIFFER FROM", worst);
  return matches;
}

bool train(mpc::Party& party, int steps) {
  std::vector<Stage> stages;
  for (int s = 0; s < party.stages(); ++s) stages.emplace_back(party, s);
  const Problem problem;
  Pipeline pipeline(stages, agreeOnSplit(party, measure(stages, problem)), problem);
  for (int step = 0; step < steps; ++step) pipeline.step();
  for (const Stage& stage : stages) stage.dismissDealer();
  return matchesPlaintext(problem, pipeline.reveal(), steps);
}

// Stage s runs on GPU s, and they wrap round if there are too few.
std::vector<int> placeStages(int number, int stages) {
  std::vector<int> gpus(stages, -1);
  if (number == kDealer) return gpus;
  int found = 0;
  if (cudaGetDeviceCount(&found) != cudaSuccess || found == 0) throw std::runtime_error("parties 0 and 1 need a GPU");
  for (int s = 0; s < stages; ++s) gpus[s] = s % found;
  return gpus;
}

int numberIn(const char* text, const char* name, int least, int most) {
  char* end = nullptr;
  const long number = std::strtol(text, &end, 10);
  if (end != text && !*end && number >= least && number <= most) return static_cast<int>(number);
  throw std::invalid_argument(name + (" must be from " + std::to_string(least)) + " to " + std::to_string(most));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4 || argc > 6) {
    std::fprintf(stderr, "usage: %s PARTY_FILE PARTY KEY_FILE [STAGES [STEPS]]\nParty 2 is the dealer.\n", argv[0]);
    return 2;
  }
  const int number = numberIn(argv[2], "PARTY", 0, kDealer);
  const int stages = argc > 4 ? numberIn(argv[4], "STAGES", 1, kLayers) : 2;
  int steps = argc > 5 ? numberIn(argv[5], "STEPS", 1, 1000) : 10;

  mpc::Party party(argv[1], number, argv[3], placeStages(number, stages));
  if (party.parties() != 3) throw std::invalid_argument("the party file must list two parties and the dealer");
  party.comm().broadcast(&steps, &steps, 1, HUSHRING_INT32, 0);  // party 0's count holds
  if (number != kDealer) return train(party, steps) ? 0 : 1;
  inParallel(stages, [&](int s) { deal(party.lane(s)); });
} catch (const std::exception& error) {
  die(error);
}
