// Profiles as earlier releases wrote them.
#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/profile.h"

namespace hushring {
namespace {

TEST(ProfileOfARelease, KeepsEveryEntry) {
  const std::string path = SOURCE_DIR "/tests/fronts/install/stored/0.1.0/profile.json";
  const nlohmann::json stored = nlohmann::json::parse(std::ifstream(path)).flatten();
  const nlohmann::json loaded = nlohmann::json::parse(Profile::load(path).json()).flatten();
  EXPECT_GT(stored.size(), 40U);
  for (const auto& [name, value] : stored.items()) EXPECT_EQ(loaded.value(name, nlohmann::json()), value) << name;
}

}  // namespace
}  // namespace hushring
