#include "tool/report.h"

#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace hushring::perf {

Report::Report(const Options& options, const Plan& plan, unsigned ranks, std::vector<Column> columns)
    : options_(options), plan_(plan), ranks_(ranks), columns_(std::move(columns)) {
  std::printf("# hushring-perf " HUSHRING_VERSION " %s: ranks %u, warmup iters %u, iters %u, validation %u\n# %s\n#\n",
              options.mode.c_str(), ranks, options.warmUps, options.iterations, options.checks, plan.note.c_str());
  std::printf("#%51s", "");
  for (const Column& column : columns_) std::printf("%35s", column.title.c_str());
  std::printf("\n#%11s  %12s  %8s  %6s  %6s", "size", "count", "type", "redop", "root");
  for (size_t i = 0; i < columns_.size(); ++i) std::printf("  %9s  %7s  %6s %6s", "time", "algbw", "busbw", "#wrong");
  std::printf("\n#%11s  %12s%26s", "(B)", "(elements)", "");
  for (size_t i = 0; i < columns_.size(); ++i) std::printf("  %9s  %7s  %6s %6s", "(us)", "(GB/s)", "(GB/s)", "");
  std::printf("\n");
}

Report::Figures Report::figures(const Row& row, size_t column) const {
  const double time = row.outcomes[column].microseconds / plan_.legs;
  const double rate = 1e-3 * static_cast<double>(row.trial.bytes()) / time;
  return {time, rate, rate * plan_.busFactor};
}

std::string_view Report::reductionName(const Row& row) const {
  return plan_.reduces ? row.trial.values.reduction.name : "none";
}

double Report::meanBusRate(size_t column) const {
  double sum = 0;
  for (const Row& row : rows_) sum += figures(row, column).busRate;
  return sum / static_cast<double>(rows_.size());
}

uint64_t Report::wrong() const {
  uint64_t sum = 0;
  for (const Row& row : rows_) {
    for (const Outcome& outcome : row.outcomes) sum += outcome.wrong;
  }
  return sum;
}

void Report::add(const Trial& trial, std::vector<Outcome> outcomes) {
  const Row& row = rows_.emplace_back(Row{trial, std::move(outcomes)});
  std::printf("%12zu  %12zu  %8s  %6s  %6d", trial.bytes(), trial.count / plan_.blocks,
              std::string(trial.values.type.name).c_str(), std::string(reductionName(row)).c_str(), plan_.root);
  for (size_t i = 0; i < columns_.size(); ++i) {
    const auto [time, algorithmRate, busRate] = figures(row, i);
    std::printf("  %9.*f  %7.2f  %6.2f %6s", time < 1e4 ? 2 : 0, time, algorithmRate, busRate,
                options_.checks ? concat(row.outcomes[i].wrong).c_str() : "N/A");
  }
  std::printf("\n");
}

void Report::finish() const {
  std::printf("# Out of bounds values : %s\n",
              options_.checks ? concat(wrong(), wrong() ? " FAILED" : " OK").c_str() : "not checked");
  for (size_t i = 0; i < columns_.size(); ++i) {
    std::printf("# Avg bus bandwidth    : %g (%s)\n", meanBusRate(i), columns_[i].title.c_str());
  }
  if (!options_.jsonFile.empty()) replaceFile(options_.jsonFile, json());
}

std::string Report::json() const {
  using Json = nlohmann::ordered_json;
  const auto ifChecked = [&](const Json& value) { return options_.checks ? value : Json(); };
  Json document = {{"version", 1},
                   {"args", options_.commandLine},
                   {"config",
                    {{"mode", options_.mode},
                     {"ranks", ranks_},
                     {"warmup_iters", options_.warmUps},
                     {"iterations", options_.iterations},
                     {"validation", options_.checks},
                     {"note", plan_.note}}}};
  for (const Row& row : rows_) {
    Json entry = {{"size", row.trial.bytes()},
                  {"count", row.trial.count / plan_.blocks},
                  {"type", row.trial.values.type.name},
                  {"redop", reductionName(row)},
                  {"root", plan_.root}};
    for (size_t i = 0; i < columns_.size(); ++i) {
      const auto [time, algorithmRate, busRate] = figures(row, i);
      entry[columns_[i].key] = {
          {"time", time}, {"alg_bw", algorithmRate}, {"bus_bw", busRate}, {"nwrong", ifChecked(row.outcomes[i].wrong)}};
    }
    document["results"].push_back(entry);
  }
  document["out_of_bounds"] = {{"count", ifChecked(wrong())}, {"okay", ifChecked(wrong() == 0)}};
  for (size_t i = 0; i < columns_.size(); ++i) document["average_bus_bandwidth"][columns_[i].key] = meanBusRate(i);
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace hushring::perf
