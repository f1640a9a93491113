// What the pinned NCCL cannot show of nccl/variables.h.
#include "nccl/variables.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "base/text.h"

namespace hushring::nccl {
namespace {

// Older releases call the plugin's init even then.
TEST(NcclEnvironment, LeavesAloneAProcessThatChoseAnotherNetwork) {
  setenv("NCCL_IB_DISABLE", "0", 1);
  setenv("NCCL_NET", "IB", 1);
  closeBypasses();
  EXPECT_STREQ(getenv("NCCL_IB_DISABLE"), "0");

  setenv("NCCL_NET", "HushRing", 1);
  closeBypasses();
  EXPECT_STREQ(getenv("NCCL_IB_DISABLE"), "1");
}

TEST(NcclEnvironment, SetsNothingThatNcclHasReadAlready) {
  for (const NcclVariable& variable : ncclVariables()) unsetenv(variable.name);
  closeBypasses();
  EXPECT_EQ(getenv("NCCL_NET"), nullptr);
  EXPECT_EQ(getenv("NCCL_NET_PLUGIN"), nullptr);
  EXPECT_STREQ(getenv("NCCL_MNNVL"), "0");
}

TEST(NcclEnvironment, IsTheSameOnEveryEngine) {
  const auto tableFor = [](const char* engine) {
    setenv("HUSHRING_ENGINE", engine, 1);
    std::map<std::string, std::string> table;
    for (const NcclVariable& variable : ncclVariables()) table[variable.name] = variable.value;
    return table;
  };
  EXPECT_EQ(tableFor("host"), tableFor("device"));
  EXPECT_EQ(tableFor("host"), tableFor("auto"));
  closeBypasses();
  for (const NcclVariable& variable : ncclVariables()) {
    if (variable.read != NcclVariable::kAfterInit) continue;
    EXPECT_STREQ(getenv(variable.name), variable.value.c_str());
  }
}

TEST(NcclEnvironment, NamesOurDevicesInEveryFormOfAnInterfaceList) {
  for (const auto& [given, expected] : std::map<std::string, std::string>{
           {"eth", "hushring-eth"},
           {"=eth1", "=hushring-eth1"},
           {"^eth0,ib", "^hushring-eth0,hushring-ib"},
           {"^=eth0,,eth1:0", "^=hushring-eth0,,hushring-eth1:0"},
           {"=^eth0", "=hushring-^eth0"},
           {"eth0, eth1", "hushring-eth0,hushring- eth1"},
           {"hushring-eth0,:1", "hushring-eth0,:1"},
           {"^", "^"},
       }) {
    EXPECT_EQ(withDeviceNames(given, false), expected);
    EXPECT_EQ(withDeviceNames(expected, false), expected) << "a child process inherits the variable";
  }
  EXPECT_EQ(withDeviceNames("^=mlx5_0:1", true), "^hushring-mlx5_0:1");
}

TEST(NcclEnvironment, AddsLl128ToEveryExclusionThatOmitsIt) {
  std::mt19937 random(3);
  for (int round = 0; round < 500; ++round) {
    std::string given, expected;
    for (const char* prefix : {"", ";allreduce:", ";Broadcast:"}) {
      if (*prefix && random() % 2) continue;
      const bool excludes = random() % 2;
      const unsigned chosen = 1 + random() % 7;
      std::string list;
      for (int i = 0; const char* protocol : {"LL", "ll128", "Simple"}) {
        if (chosen >> i++ & 1) list += concat(list.empty() ? "" : ",", protocol);
      }
      given += concat(prefix, excludes ? "^" : "", list);
      expected += concat(prefix, excludes ? "^" : "", list, excludes && !(chosen & 2) ? ",LL128" : "");
    }
    ASSERT_EQ(withoutImpliedLl128(given), expected);
    ASSERT_EQ(withoutImpliedLl128(expected), expected);
  }
  EXPECT_EQ(withoutImpliedLl128("^"), "^LL128");
  EXPECT_EQ(withoutImpliedLl128("^LL^"), "^LL^,LL128");
  EXPECT_EQ(withoutImpliedLl128("^LL:"), "^LL,LL128:");
  EXPECT_EQ(withoutImpliedLl128("allreduce::^LL:rest"), "allreduce::^LL,LL128:rest");
  EXPECT_EQ(withoutImpliedLl128(":"), ":");
  EXPECT_EQ(withoutImpliedLl128("^LL, LL128"), "^LL, LL128,LL128");
}

}  // namespace
}  // namespace hushring::nccl
