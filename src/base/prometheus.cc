#include "base/prometheus.h"

#include <iomanip>
#include <nlohmann/json.hpp>

#include "base/counters.h"
#include "base/text.h"

namespace hushring {
namespace {

using Json = nlohmann::ordered_json;

// The strings are printable ASCII, which std::quoted escapes as Prometheus does.
std::string label(std::string_view name, const Json& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : value.is_null() ? "" : value.dump();
  return concat(',', name, '=', std::quoted(text));
}

class Exposition {
 public:
  // The collector merges all files of a node, so every series names its process. Prometheus sets `job` itself.
  explicit Exposition(const Json& stats)
      : process_(label("job_name", stats["job"]).substr(1) + label("host", stats["host"]) + label("pid", stats["pid"]) +
                 label("rank", stats["rank"])),
        text_(concat(kJsonComment, stats.dump(), '\n')) {}

  void family(std::string_view name, bool counter, std::string_view help) {
    name_ = concat("hushring_", name, counter ? "_total" : "");
    text_ += concat("# HELP ", name_, ' ', help, "\n# TYPE ", name_, counter ? " counter\n" : " gauge\n");
  }
  void sample(const Json& value, const std::string& labels = "") {
    text_ += concat(name_, '{', process_, labels, "} ", value.dump(), '\n');
  }
  const std::string& text() const { return text_; }

 private:
  const std::string process_;
  std::string name_, text_;
};

}  // namespace

std::string prometheusText(const Json& stats) {
  Exposition out(stats);
  std::string facts;
  for (const char* name : {"version", "ranks", "cipher", "engine", "transport", "guard", "key_fingerprint"}) {
    facts += label(name, stats[name]);
  }
  out.family("info", false, "What the process uses.");
  out.sample(1, facts);
  out.family("updated_timestamp_seconds", false, "When the file was written.");
  out.sample(stats["time"]);
  out.family("uncovered", false, "How many libraries or links reached another node in clear.");
  out.sample(stats["uncovered"].size());
  out.family("library_covered", false, "1 for a library that the guard sealed, 0 for one seen in clear.");
  for (const Json& name : stats["uncovered"]) out.sample(0, label("library", name));
  for (const Json& name : stats["covered"]) {
    const Json& uncovered = stats["uncovered"];
    if (std::find(uncovered.begin(), uncovered.end(), name) == uncovered.end()) out.sample(1, label("library", name));
  }
  for (const char* name : kCounterNames) {
    out.family(name, true, concat("The counter ", name, " of Hushring's manual."));
    out.sample(stats[name]);
  }
  for (const char* name : {"connections", "sent_bytes", "received_bytes", "sending_seconds"}) {
    out.family(concat("peer_", name), true, concat("Each peer's ", name, '.'));
    for (const Json& peer : stats["peers"]) {
      out.sample(peer[name], label("peer", peer["name"]) + label("address", peer["address"]) +
                                 label("transport", peer["transport"]));
    }
  }
  return out.text();
}

}  // namespace hushring
