#include "tool/sweep.h"

#include <algorithm>
#include <deque>
#include <filesystem>

#include "base/error.h"
#include "tool/report.h"

namespace hushring::perf {
namespace {

// Ranks that disagree would hang, or blame the network for each other's values.
void requireAgreement(const Options& o, World& world) {
  std::string algorithms;
  for (const std::string& name : o.algorithms) algorithms += name + ',';
  const size_t ours = std::hash<std::string>()(concat(
      o.mode, ' ', o.minBytes, ' ', o.maxBytes, ' ', o.stepBytes, ' ', o.stepFactor, ' ', o.iterations, ' ', o.warmUps,
      ' ', o.checks, ' ', o.type, ' ', o.op, ' ', o.collective, ' ', o.network, ' ', algorithms, o.root));
  const std::vector<size_t> all = world.ranks.allGather(ours);
  const auto other = std::ranges::find_if(all, [&](size_t theirs) { return theirs != ours; });
  if (other != all.end()) throw Error(Error::kUsage, "rank ", other - all.begin(), " was given other options");
}

uint64_t nextSize(const Options& options, uint64_t bytes) {
  return options.stepFactor > 1 ? std::max<uint64_t>(bytes * options.stepFactor, 1) : bytes + options.stepBytes;
}

}  // namespace

void requireSweep(const Options& options) {
  dataTypes(options.type);
  reductions(options.op);
  if (!options.algorithms.empty() && options.mode != "allreduce") throw Error(Error::kUsage, "--algo is for allreduce");
  if (options.minBytes > options.maxBytes) {
    throw Error(Error::kUsage, "-b, ", options.minBytes, " bytes, is more than -e, ", options.maxBytes);
  }
  if (options.stepFactor == 1 && options.stepBytes == 0) throw Error(Error::kUsage, "-i must not be 0");
}

int sweep(const Options& options, World& world) {
  const std::string& file = options.jsonFile;
  if (world.rank() == 0 && !file.empty() && access(std::filesystem::absolute(file).parent_path().c_str(), W_OK) != 0) {
    throw Error(Error::kUsage, "cannot write ", file, ": ", describeErrno());
  }
  requireAgreement(options, world);
  const Plan plan = std::ranges::find(kModes, options.mode, &Mode::name)->plan(options, world);
  const bool several = plan.contenders.size() > 1, bothPlacements = plan.hasInPlace && !several;

  std::deque<Runner> runners;
  std::vector<Report::Column> columns;
  for (const Plan::Contender& contender : plan.contenders) {
    runners.emplace_back(contender, options, world, several && plan.apart);
    if (several) columns.push_back({contender.name, lowercase(split(contender.name, ' ')[0])});
  }
  if (!several) columns.push_back({plan.contenders[0].name + ", out-of-place", "out_of_place"});
  if (bothPlacements) columns.push_back({"in-place", "in_place"});
  std::optional<Report> report;
  if (world.rank() == 0) report.emplace(options, plan, world.size(), columns);

  bool right = true;
  uint64_t salt = 0;
  for (const DataType& type : dataTypes(options.type)) {
    // Where nothing is reduced, the inputs of max are the most varied.
    for (const Reduction& reduction : reductions(plan.reduces ? options.op : "max")) {
      for (uint64_t bytes = options.minBytes; bytes <= options.maxBytes; bytes = nextSize(options, bytes)) {
        Trial trial{{type, reduction, world.size()}, bytes / type.bytes / plan.blocks * plan.blocks};
        std::vector<Outcome> outcomes;
        for (size_t column = 0; column < columns.size(); ++column) {
          trial.inPlace = bothPlacements && column == 1;
          trial.values.salt = salt += options.checks + 1;
          right &= outcomes.emplace_back(runners[several ? column : 0].measure(trial)).wrong == 0;
        }
        if (report) report->add(trial, std::move(outcomes));
      }
    }
  }
  for (Runner& runner : runners) runner.finish();
  if (report) report->finish();
  world.ranks.barrier();  // a launcher ends all ranks when the first fails
  return right ? 0 : 1;
}

}  // namespace hushring::perf
