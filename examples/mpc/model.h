// The network and its data, and the same training in plaintext, to check against.
// A layer computes z = xW, and all but the last then z + z^2/4. The loss is the squared error.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

constexpr int kWidths[] = {4, 12, 8, 4, 1};
constexpr int kLayers = std::size(kWidths) - 1;
constexpr int kMicrobatches = 4, kRows = 8;  // in each
constexpr int kRateBits = 7;                 // a step subtracts the summed gradient / 2^7

using Values = std::vector<double>;
using Weights = std::vector<Values>;

// Made up from a fixed seed, so that either party can check the result. In a real job each would load only its own
// part.
struct Problem {
  Problem() {
    std::mt19937 random(1);
    const auto uniform = [&](int count, double bound) {
      Values values(count);
      for (double& value : values) value = bound * (std::ldexp(random(), -31) - 1);
      return values;
    };
    for (int l = 0; l < kLayers; ++l)
      weights.push_back(uniform(kWidths[l] * kWidths[l + 1], std::sqrt(3. / kWidths[l])));
    for (int m = 0; m < kMicrobatches; ++m) {
      const Values& x = inputs.emplace_back(uniform(kRows * kWidths[0], 1));
      Values& y = labels.emplace_back();
      for (size_t i = 0; i < x.size(); i += kWidths[0]) y.push_back(x[i] - x[i + 1] / 2 + x[i + 2] * x[i + 3] / 4);
    }
  }

  // Returns the mean squared error, and moves `next` against its gradient.
  double descend(const Weights& now, Weights& next) const {
    double loss = 0;
    for (int sample = 0; sample < kMicrobatches * kRows; ++sample) {
      const double* const input = &inputs[sample / kRows][sample % kRows * kWidths[0]];
      std::vector<Values> x = {Values(input, input + kWidths[0])}, z;
      for (int l = 0; l < kLayers; ++l) {
        Values& sums = z.emplace_back(kWidths[l + 1]);
        for (size_t i = 0; i < now[l].size(); ++i) sums[i % sums.size()] += x[l][i / sums.size()] * now[l][i];
        for (double& value : x.emplace_back(sums)) value += value * value / 4;
      }
      Values error = {z.back()[0] - labels[sample / kRows][sample % kRows]};
      loss += error[0] * error[0] / (kMicrobatches * kRows);
      for (int l = kLayers - 1; l >= 0; --l) {
        Values below(kWidths[l]);
        for (size_t i = 0; i < now[l].size(); ++i) {
          const size_t from = i / error.size(), to = i % error.size();
          next[l][i] -= std::ldexp(x[l][from] * error[to], -kRateBits);
          if (l > 0) below[from] += now[l][i] * error[to] * (1 + z[l - 1][from] / 2);
        }
        error = below;
      }
    }
    return loss;
  }

  double loss(Weights trained) const { return descend(Weights(trained), trained); }

  Weights trainInPlaintext(int steps) const {
    Weights trained = weights;
    for (int step = 0; step < steps; ++step) descend(Weights(trained), trained);
    return trained;
  }

  Weights weights;
  std::vector<Values> inputs, labels;  // for each microbatch
};
