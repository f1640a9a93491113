// What a driver knows of the targets.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace hushring::fuzz {

using Buffer = std::vector<uint8_t>;

class Input;

struct Target {
  const char* name;
  bool (*body)(Input&);
  // Inputs that are accepted, which shows that they get to the end.
  std::vector<Buffer> (*seeds)();
  // Inputs that once broke a property, and are refused.
  std::vector<Buffer> (*findings)() = [] { return std::vector<Buffer>(); };

  // Returns whether the library accepted the input, and aborts if it broke a property.
  bool run(std::span<const uint8_t> bytes) const;
};

std::span<const Target> targets();

}  // namespace hushring::fuzz
