#include "harness/native/vectors.h"

#include <fstream>
#include <stdexcept>

#include "base/text.h"

namespace hushring::testing {

std::vector<uint8_t> TestVector::bytes(const std::string& name) const {
  const std::string& digits = at(name);
  if (digits.starts_with('"')) return {digits.begin() + 1, digits.end() - 1};
  std::vector<uint8_t> decoded;
  for (size_t i = 0; i + 1 < digits.size(); i += 2) decoded.push_back(std::stoi(digits.substr(i, 2), nullptr, 16));
  return decoded;
}

std::vector<TestVector> readVectors(const std::string& file) {
  std::ifstream input(VECTORS_DIR "/" + file);
  if (!input) throw std::runtime_error(file + " is missing: install python3-cryptography-vectors");
  std::vector<TestVector> vectors;
  TestVector section;
  for (std::string raw; std::getline(input, raw);) {
    std::string_view line = trim(raw);
    if (line.empty() || line[0] == '#') continue;
    const bool heading = line[0] == '[';
    if (heading) line = line.substr(1, line.size() - 2);
    const size_t equals = line.find('=');
    const std::string name(trim(line.substr(0, equals)));
    if (lowercase(name) == "count") vectors.push_back(section);
    TestVector& target = heading || vectors.empty() ? section : vectors.back();
    target[name] = equals == std::string_view::npos ? "" : trim(line.substr(equals + 1));
  }
  return vectors;
}

}  // namespace hushring::testing
