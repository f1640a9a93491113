#include <CLI/CLI.hpp>
#include <cstdio>

#include "base/settings.h"
#include "base/text.h"
#include "tool/mode.h"
#include "tool/sweep.h"

namespace hushring::perf {
namespace {

constexpr int kBadCommandLine = 2;
constexpr uint64_t kMostBytes = uint64_t{1} << 40;

void addSize(CLI::App& app, const std::string& names, uint64_t& into, const std::string& description) {
  const auto parse = [&into, names](const std::string& text) {
    const std::optional<uint64_t> bytes = parseSize(text);
    if (!bytes || *bytes > kMostBytes) throw CLI::ValidationError(names, "must be a size such as 64K, up to 1024G");
    into = *bytes;
  };
  app.add_option_function<std::string>(names, parse, description)
      ->type_name("SIZE")
      ->default_str(concat(into >> 20, 'M'));
}

void addOptions(CLI::App& app, Options& options) {
  std::vector<std::string> names;
  std::string footer = "Modes:";
  for (const Mode& mode : kModes) {
    names.emplace_back(mode.name);
    footer += concat("\n  ", mode.name, ": ", mode.summary);
  }
  app.footer(footer + "\n\nExample:\n  hushring-perf bandwidth -b 8 -e 64M -f 2");
  app.set_version_flag("--version", "hushring-perf " HUSHRING_VERSION);
  app.add_option("MODE", options.mode)->required()->check(CLI::IsMember(names));

  app.add_option("--nodes", options.nodes, "Start this many nodes on loopback. Default, without a launcher: 2")
      ->check(CLI::Range(1, 256));
  app.add_option("--ranks-per-node", options.ranksPerNode, "For each of those. Default: 1")->check(CLI::Range(1, 256));
  app.add_flag("--device", options.onDevice, "Use device buffers, as the mode nccl always does");

  std::vector<std::string> algorithms(kAlgorithmNames.begin(), kAlgorithmNames.end());
  algorithms.emplace_back("all");
  app.add_option("--algo", options.algorithms, "For allreduce: one, or several side by side. Default: HUSHRING_ALGO")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(algorithms));

  app.option_defaults()->always_capture_default();
  addSize(app, "-b,--minbytes", options.minBytes, "The first size");
  addSize(app, "-e,--maxbytes", options.maxBytes, "The last size");
  addSize(app, "-i,--stepbytes", options.stepBytes, "Added from one size to the next");
  app.add_option("-f,--stepfactor", options.stepFactor, "Multiplies instead")->check(CLI::Range(1, 1 << 20));
  app.add_option("-n,--iters", options.iterations, "Timed iterations")->check(CLI::Range(1, 1 << 30));
  app.add_option("-w,--warmup_iters", options.warmUps, "Iterations before those")->check(CLI::Range(0, 1 << 30));
  app.add_option("-c,--check", options.checks, "Checked iterations after those")->check(CLI::Range(0, 1 << 30));
  app.add_option("-d,--datatype", options.type, "[u]int8, [u]int32, [u]int64, half, bfloat16, float, double or all");
  app.add_option("-o,--op", options.op, "sum, prod, max, min, avg or all");
  app.add_option("-r,--root", options.root, "Of a broadcast");
  app.add_option("-J,--output_file", options.jsonFile, "Also write the results there, as JSON");

  app.option_defaults()->group("For the mode nccl");
  app.add_option("--collective", options.collective)->check(CLI::IsMember({"allreduce", "sendrecv"}));
  app.add_option("--net", options.network)->check(CLI::IsMember({"both", "hushring", "socket"}));
  app.add_option("--nccl", options.ncclLibrary, "The library");
}

int dispatch(int argc, char** argv) {
  Options options{.commandLine = {argv, argv + argc}};
  CLI::App app("Measures Hushring, with the flags and the columns of nccl-tests.", "hushring-perf");
  addOptions(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadCommandLine;
  }
  // If only one end of the range is given, the other moves as far as needed to keep the two in order.
  if (app.count("-b") == 0) options.minBytes = std::min(options.minBytes, options.maxBytes);
  if (app.count("-e") == 0) options.maxBytes = std::max(options.minBytes, options.maxBytes);
  if (options.mode == "barrier") options.minBytes = options.maxBytes = 0;
  requireSweep(options);
  return tuning::runRanks("hushring-perf " HUSHRING_VERSION, {options.nodes, options.ranksPerNode},
                          [&](World& world) { return sweep(options, world); });
}

}  // namespace
}  // namespace hushring::perf

int main(int argc, char** argv) {
  setlinebuf(stdout);
  try {
    return hushring::perf::dispatch(argc, argv);
  } catch (...) {
    return hushring::perf::reportFailure(std::nullopt);
  }
}
