// Prints, as JSON, what the cost model predicts for an fp32 allreduce on 2 to 1,024 nodes of 8 GPUs. Nothing is
// measured.
#include <iostream>
#include <nlohmann/json.hpp>

#include "coll/schedule/selection.h"

int main() try {
  using namespace hushring;
  constexpr uint32_t kGpus = 8;
  constexpr LinkCost kLink{10, 50};  // 400 Gbit/s a node
  Profile profile;
  profile.rank = {
      .message = 2, .sealedRate = 25, .localLatency = 5, .localMessage = 0.3, .copyRate = 300, .reduceRate = 500};

  nlohmann::json points;
  for (uint32_t nodes = 2; nodes <= 1024; nodes *= 2) {
    std::vector<uint32_t> labels(nodes * kGpus);
    for (uint32_t rank = 0; rank < labels.size(); ++rank) labels[rank] = rank / kGpus;
    const Layout layout(labels);
    for (const uint64_t bytes : {1 << 10, 1 << 20, 256 << 20}) {
      const Problem problem{.collective = Collective::kAllreduce, .count = bytes / sizeof(float), .ordered = true};
      for (size_t i = 0; i < kAlgorithmNames.size(); ++i) {
        const Method method = chooseMethod(problem, sizeof(float), Algorithm(i), layout, profile, kLink);
        points.push_back({{"nodes", nodes},
                          {"bytes", bytes},
                          {"algorithm", kAlgorithmNames[i]},
                          {"chosen", nameOf(method.algorithm)},
                          {"leaders", method.leaders},
                          {"short", method.bruckShort},
                          {"factors", method.bruckFactors},
                          {"us", predictMicroseconds(problem, sizeof(float), method, layout, profile, kLink)}});
      }
    }
  }
  std::cout << nlohmann::json{{"gpus_per_node", kGpus},
                              {"link_gb_per_s", kLink.rate},
                              {"sealed_gb_per_s", profile.rank.sealedRate},
                              {"modelled", points}}
            << '\n';
} catch (const std::exception& error) {
  std::cerr << "predict: " << error.what() << '\n';
  return 1;
}
