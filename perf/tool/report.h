// The table and the JSON, laid out as nccl-tests does.
#pragma once

#include "tool/runner.h"

namespace hushring::perf {

class Report {
 public:
  struct Column {
    std::string title, key;  // in the table, and in the JSON
  };

  // Prints the heading.
  Report(const Options& options, const Plan& plan, unsigned ranks, std::vector<Column> columns);

  // Prints a row, with an outcome for each column.
  void add(const Trial& trial, std::vector<Outcome> outcomes);
  // Prints the summary, and writes the JSON.
  void finish() const;

 private:
  struct Row {
    Trial trial;
    std::vector<Outcome> outcomes;
  };
  struct Figures {
    double time, algorithmRate, busRate;
  };

  Figures figures(const Row& row, size_t column) const;
  std::string_view reductionName(const Row& row) const;
  double meanBusRate(size_t column) const;
  uint64_t wrong() const;
  std::string json() const;

  const Options& options_;
  const Plan& plan_;
  unsigned ranks_;
  std::vector<Column> columns_;
  std::vector<Row> rows_;
};

}  // namespace hushring::perf
