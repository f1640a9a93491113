// A process's stats in Prometheus's text format, as node_exporter's textfile collector reads it.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace hushring {

// The text begins with this comment, and the same stats as one line of JSON, which `hushring report` reads.
inline constexpr std::string_view kJsonComment = "# hushring ";

std::string prometheusText(const nlohmann::ordered_json& stats);

}  // namespace hushring
