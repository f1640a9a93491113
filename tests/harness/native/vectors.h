// Published test vectors, from Debian's python3-cryptography-vectors.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace hushring::testing {

// The "Name = value" lines of one case, with its section's. A bare word such as FAIL has an empty value.
struct TestVector : std::map<std::string, std::string> {
  // From hexadecimal, or from text in quotes.
  std::vector<uint8_t> bytes(const std::string& name) const;
};

// `file` is relative to the package's folder, as in "ciphers/AES/GCM/gcmDecrypt128.rsp". Throws if it is missing.
std::vector<TestVector> readVectors(const std::string& file);

}  // namespace hushring::testing
