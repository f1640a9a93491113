// The subcommands, one file each. They throw on failure, and return the exit status otherwise.
// Only main.cc knows the command line, since CLI11 is slow to compile.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace hushring::cli {

// "-" is standard output. `imported` takes the key from standard input, in place of making one.
int keygen(const std::string& path, bool imported);
// Without a path it takes the key of the settings.
int pubkey(const std::optional<std::string>& path);

struct JobOptions {
  bool collNet = false, mpi = false;
  std::vector<std::string> seal, noSeal;  // each may be a comma list
};
// Returns only if the command could not be started.
int run(const std::vector<std::string>& command, const JobOptions& options);
int env(const JobOptions& options);

struct DoctorOptions {
  std::string nccl;             // empty: search for it
  std::string listen, connect;  // HOST:PORT, in at most one of them
  bool json = false;
};
// Returns 1 if a job under `run` would fail or send in clear.
int doctor(const DoctorOptions& options);

// Returns 1 unless every rank has a file among these, and was sealed.
int reportOn(const std::vector<std::string>& paths, bool json);

struct AggregateOptions {
  std::string listen = "127.0.0.1:29700", memory = "1G";
};
// Returns at SIGINT or SIGTERM.
int aggregate(const AggregateOptions& options);

}  // namespace hushring::cli
