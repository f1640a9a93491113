// Profiles, which come from a file or from rank 0, and the plans that are made by them.
#pragma once

#include "coll/schedule/selection.h"
#include "harness/native/schedule_checker.h"
#include "net/channel/chunk_sizer.h"
#include "security/fuzz/input.h"

namespace hushring::fuzz::profile {

inline void checkPlan(const Profile& profile, uint32_t nodes, uint32_t ranksOnEach, uint64_t bytes) {
  const LinkCost link = profile.link.value_or(LinkCost());
  const Layout layout = testing::makeLayout(nodes, ranksOnEach);
  Problem problem{Collective::kAllreduce, bytes};
  const Method method = chooseMethod(problem, 1, Algorithm::kAuto, layout, profile, link);
  require(predictMicroseconds(problem, 1, method, layout, profile, link) >= 0, "a prediction is a time");
  problem.count = 7;
  const std::string fault = testing::faultIn(problem, testing::schedulesOf(problem, method, layout));
  if (!fault.empty()) fail("no profile leads to a wrong schedule", fault.c_str());

  const Cut cut = ChunkSizer(ChunkSizer::Place::kHost, profile.host, link, 2).choose(bytes, 1);
  require(cut.segments >= 1 && cut.segments <= 16 && cut.ways <= 2, "no profile leads to a chunk that cannot be");
}

inline bool run(Input& input) {
  Profile profile;
  if (!accepts([&] { profile = Profile::parse(asText(input.rest()), "the profile"); })) return false;
  const std::string json = profile.json();
  require(Profile::parse(json, "its copy").json() == json, "a profile survives a round trip");
  const BestAllreduce best = profile.bestAllreduces.empty() ? BestAllreduce{3, 6, 1000} : profile.bestAllreduces.back();
  checkPlan(profile, std::min(best.nodes, 7U), std::min(best.ranks / best.nodes, 3U), best.bytes);
  return true;
}

inline std::vector<Buffer> seeds() {
  Profile measured;
  measured.link = {20, 12.5};
  measured.exchanges = {{1, {{100, 10}, {4000, 30}}}, {3, {{100, 20}}}};
  return {Seed().raw(measured.json()), Seed().raw(R"({"version":1,"a/b~":[{},null]} // a comment)"),
          Seed().raw(R"({"version":1,"exchanges":[{"peers":2,"bytes":9,"us":1.5}],"rank":{"message_us":1e-3}})"),
          Seed().raw(R"({"version":1,"best_allreduces":[{"nodes":3,"ranks":6,"bytes":64,"algorithm":"bruck",)"
                     R"("leaders":2,"short":true,"factors":[2,3]}]})")};
}

}  // namespace hushring::fuzz::profile
