// `probe stream hushring tcp --bytes 512K` prints every round's figure as JSON. With one contender it suits a profiler.
#include <CLI/CLI.hpp>
#include <iostream>
#include <nlohmann/json.hpp>

#include "probes/probes.h"

namespace hushring::perf {
namespace {

constexpr int kUnavailable = 77;

int dispatch(int argc, char** argv) {
  const std::map<std::string, Findings (*)(const Options&)> probes = {
      {"stream", stream}, {"pingpong", pingPong}, {"seal", seal}, {"open", open}, {"mask", mask}};
  std::string probe;
  Options options;
  CLI::App app("Times Hushring and its peers in interleaved rounds.", "probe");
  app.option_defaults()->always_capture_default();
  app.add_option("PROBE", probe)->required()->check(CLI::IsMember(probes));
  app.add_option("CONTENDERS", options.contenders,
                 "hushring, c-api, tcp, tls; to seal and open: hushring, ipsec-mb; "
                 "to mask: ipsec-mb, or as in mask-int32 and unmask-float32-verified")
      ->required();
  app.add_option("--bytes", options.sizes, "Message sizes")
      ->delimiter(',')
      ->check(CLI::Range(1, 1 << 30))
      ->transform(CLI::AsSizeValue(false));
  app.add_option("--rounds", options.rounds)->check(CLI::Range(1, 1000));
  app.add_option("--seconds", options.seconds, "For each contender in each round")->check(CLI::Range(1e-4, 600.0));
  app.add_option("--cores", options.coresPerEnd, "For each end; 0 pins nothing");
  app.add_option("--gbit", options.gigabits, "Cross a tbf link of this many Gbit/s; 0 is loopback");
  app.add_option("--rails", options.rails, "How many such links")->check(CLI::Range(1, 8));
  CLI11_PARSE(app, argc, argv);

  const Findings findings = probes.at(probe)(options);
  nlohmann::ordered_json json = {{"facts", findings.facts}};
  for (const auto& [bytes, samples] : findings.samples) json["samples"][std::to_string(bytes)] = samples;
  std::cout << json << '\n';
  return 0;
}

}  // namespace
}  // namespace hushring::perf

int main(int argc, char** argv) {
  try {
    return hushring::perf::dispatch(argc, argv);
  } catch (const hushring::perf::Unavailable& unavailable) {
    std::cerr << unavailable.what() << '\n';
    return hushring::perf::kUnavailable;
  } catch (const std::exception& error) {
    std::cerr << "probe: " << error.what() << '\n';
    return 1;
  }
}
