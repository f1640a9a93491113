// How a list of Bruck factors is read. Schedules and the cost model share this.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace hushring::scheduling {

// Past its end a list repeats its last factor, and an empty one is all twos.
using Factors = std::span<const uint32_t>;

// A step of a cyclic shift, in which a member talks to those `distance`, 2 `distance` and so on away.
struct Stride {
  uint32_t distance;  // the product of the earlier factors
  uint32_t peers;

  // How many members lie from peer j on, before peer j + 1 or a full turn.
  uint32_t width(uint32_t j, uint32_t members) const { return std::min(distance, members - j * distance); }
};

inline std::vector<Stride> stridesOf(uint32_t members, Factors factors) {
  std::vector<Stride> strides;
  for (uint64_t distance = 1; distance < members;) {
    const uint32_t factor = factors.empty() ? 2 : factors[std::min(strides.size(), factors.size() - 1)];
    strides.push_back({uint32_t(distance), std::min<uint32_t>(factor - 1, (members - 1) / distance)});
    distance *= factor;
  }
  return strides;
}

inline uint32_t leastPrimeFactor(uint32_t number) {
  for (uint64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return divisor;
  }
  return number;
}

// The short form numbers the members in a mixed radix, and runs one shift for each digit.
struct Digit {
  uint32_t radix;
  std::vector<Stride> strides;
};

// A factor that divides what is left of `members` is a digit. Any other begins a shift over the least prime left.
inline std::vector<Digit> digitsOf(uint32_t members, Factors factors) {
  std::vector<Digit> digits;
  while (members > 1) {
    const uint32_t radix = !factors.empty() && members % factors[0] == 0 ? factors[0] : leastPrimeFactor(members);
    digits.push_back({radix, stridesOf(radix, factors)});
    if (!factors.empty()) factors = factors.subspan(std::min(digits.back().strides.size(), factors.size() - 1));
    members /= radix;
  }
  return digits;
}

// Within a node, all talk to the leaders at once, unless few leaders would have to take in many long vectors. Then a
// binomial tree spreads the work and bounds the scratch.
inline std::vector<Stride> stridesWithinNode(uint32_t members, uint32_t leaders, uint64_t count) {
  constexpr uint64_t kShortCount = 2048;
  const uint32_t factor = count <= kShortCount || members <= 2 * leaders + 1 ? members : 2;
  return stridesOf(members, {&factor, 1});
}

}  // namespace hushring::scheduling
