#include <CLI/CLI.hpp>
#include <cstdio>
#include <span>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "tune/tune.h"

namespace hushring::cli {
namespace {

constexpr int kFailure = 1, kBadCommandLine = 2;

// Standard output is for keys, exports and the job.
void logToStandardError(LogLevel level, const char* message) noexcept {
  std::fprintf(stderr, "hushring: %s%s\n", level == LogLevel::kWarning ? "warning: " : "", message);
}

void addKeygen(CLI::App& app, int& status) {
  CLI::App* const command = app.add_subcommand("keygen", "Make a job key");
  command->footer("Every rank of a job needs the same key. Use a new one for each job.");
  auto* const file =
      command->add_option("FILE", "Created with mode 0600, never replaced. Default, or -: standard output");
  auto* const imported =
      command->add_flag("--stdin")
          ->description("Take the key from standard input, as from a KMS: 32 raw bytes, hex or base64")
          ->disable_flag_override();
  command->callback([file, imported, &status] {
    if (*file && file->as<std::string>().empty()) throw CLI::ValidationError("FILE", "the name is empty");
    status = keygen(*file ? file->as<std::string>() : "-", imported->count() > 0);
  });
}

void addPubkey(CLI::App& app, int& status) {
  CLI::App* const command = app.add_subcommand("pubkey", "Print the public key of a party's key");
  command->footer("Parties that distrust each other each make a key with `keygen`, and swap only public keys.");
  auto* const file = command->add_option("FILE", "Default: HUSHRING_KEY_FILE or HUSHRING_KEY. -: standard input");
  command->callback(
      [file, &status] { status = pubkey(*file ? std::optional(file->as<std::string>()) : std::nullopt); });
}

std::shared_ptr<JobOptions> addJobOptions(CLI::App& command) {
  auto options = std::make_shared<JobOptions>();
  command.add_flag("--collnet", options->collNet, "Let Hushring run the allreduces between nodes where that is faster")
      ->disable_flag_override();
  command
      .add_flag("--mpi", options->mpi, "Also seal MPI, by keeping it to TCP and shared memory, and run its allreduces")
      ->disable_flag_override();
  const auto isLibrary = [](const std::string& value) {
    return split(value, ',').empty() || value.starts_with('-') ? "it needs the name of a library" : "";
  };
  const auto add = [&](const char* name, std::vector<std::string>& libraries, const char* description) {
    command.add_option(name, libraries, description)->type_name("LIBRARY")->allow_extra_args(false)->check(isLibrary);
  };
  add("--seal", options->seal, "Also seal the TCP sockets of this library, or of `program`, the program itself");
  add("--no-seal", options->noSeal, "Leave those of this library in clear: a file's name, nccl, torch, zmq or mpi");
  return options;
}

void addRun(CLI::App& app, int& status, std::span<char*> job) {
  CLI::App* const command = app.add_subcommand("run", "Run a command whose traffic between nodes is encrypted");
  command->footer(
      "  hushring run [OPTIONS] -- COMMAND [ARGUMENT...]\n\n"
      "Checks the settings, the files and interfaces that they name, and the plugin. Then sets the variables that\n"
      "`hushring env` prints, and becomes COMMAND.\n"
      "Start it on every node: inside srun or mpirun, not around them.\n"
      "The status is COMMAND's; 1 if a check fails, 126 or 127 if COMMAND cannot start.");
  command->callback([job, options = addJobOptions(*command), &status] {
    if (job.empty()) throw CLI::RequiredError("A command, as in `hushring run -- python train.py`,");
    status = run({job.begin(), job.end()}, *options);
  });
}

void addEnv(CLI::App& app, int& status) {
  CLI::App* const command = app.add_subcommand("env", "Print the variables that `run` sets, for a shell");
  command->footer("Use it as: eval \"$(hushring env)\"");
  command->callback([options = addJobOptions(*command), &status] { status = env(*options); });
}

void addDoctor(CLI::App& app, int& status) {
  CLI::App* const command = app.add_subcommand("doctor", "Check this node, and say how to fix what is wrong");
  command->footer(
      "Run it with the job's variables. The status is 1 if a job under `hushring run` would fail or send in clear.\n"
      "To test the link and compare keys, run it on two nodes: one listens, and the other connects.");
  const auto options = std::make_shared<DoctorOptions>();
  const auto notEmpty = [](const std::string& value) { return value.empty() ? "the value is empty" : ""; };
  const auto add = [&](const char* name, std::string& value, const char* type, const char* description) {
    return command->add_option(name, value, description)->type_name(type)->check(notEmpty);
  };
  command->add_flag("--json", options->json, "Print the report as JSON");
  add("--nccl", options->nccl, "FILE", "The job's libnccl.so.2. Default: python3's, else the loader's");
  auto* const listen = add("--listen", options->listen, "HOST:PORT", "Wait for a peer");
  add("--connect", options->connect, "HOST:PORT", "Join a peer")->excludes(listen);
  command->callback([options, &status] { status = doctor(*options); });
}

void addReport(CLI::App& app, int& status) {
  CLI::App* const command = app.add_subcommand("report", "Say from a job's stats files whether it was sealed");
  command->footer(
      "Run the job with HUSHRING_STATS_FILE=FOLDER/%h-%p.json, and a folder of its own.\n"
      "The status is 1 unless every rank has a file, and none left anything in clear.");
  auto* const json = command->add_flag("--json")->description("Print the report as JSON")->disable_flag_override();
  auto* const files =
      command->add_option("FILE", "Stats files, or folders of them")->required()->expected(1, -1)->allow_extra_args();
  command->callback([files, json, &status] { status = reportOn(files->results(), json->count() > 0); });
}

void addTune(CLI::App& app, int& status) {
  CLI::App* const command = app.add_subcommand("tune", "Measure this machine and its link, for HUSHRING_PROFILE");
  command->footer(
      "To measure the link, run it on two nodes with the same key: one listens, and the other connects.\n"
      "To measure collectives, run it with --collectives as every rank of a job.");
  const auto options = std::make_shared<tuning::TuneOptions>();
  command->add_option("-o,--output", options->output, "The profile")->capture_default_str();
  auto* const listen = command->add_option("--listen", options->listen, "Wait for a peer")->type_name("HOST:PORT");
  command->add_option("--connect", options->connect, "Join a peer")->type_name("HOST:PORT")->excludes(listen);
  command->add_option("--gpu", options->gpu, "The GPU to time. Default: 0, if there is one");
  command->add_option("--ranks-per-node", options->ranksPerNode, "How many ranks of a job will share the cores")
      ->check(CLI::Range(1, 1024));
  auto* const collectives = command
                                ->add_flag("--collectives", options->collectives,
                                           "Measure those instead, and add them to HUSHRING_PROFILE's entries")
                                ->excludes("--listen", "--connect", "--gpu");
  command->add_option("--nodes", options->nodes, "Start this many nodes on loopback. Default, without a launcher: 2")
      ->check(CLI::Range(1, 256))
      ->needs(collectives);
  command->add_flag("--device", options->onDevice, "Use device buffers")->needs(collectives);
  command->add_flag("--quick", options->quick, "Few repeats: a trial, too rough to keep");
  command->callback([options, &status] { status = tuning::tune(*options); });
}

void addAggregate(CLI::App& app, int& status) {
  CLI::App* const command = app.add_subcommand("aggregate", "Combine masked allreduces, with no key to read them");
  command->footer(
      "Jobs reach it with HUSHRING_ALLREDUCE=hear and HUSHRING_AGGREGATOR=HOST:PORT.\n"
      "With HUSHRING_AGGREGATOR_KEY_FILE set, it admits only jobs that hold that key. It runs until it is signalled.");
  const auto options = std::make_shared<AggregateOptions>();
  command->add_option("--listen", options->listen, "Where to serve")->type_name("HOST:PORT")->capture_default_str();
  command->add_option("--memory", options->memory, "For all jobs' frames")->type_name("SIZE")->capture_default_str();
  command->callback([options, &status] { status = aggregate(*options); });
}

// The index of the job's first argument. The job's arguments bypass CLI11, which would give "--", "++" and "[a,b]"
// meanings of its own.
size_t startOfJob(std::span<char*> words) {
  if (words.size() < 2 || std::string_view(words[1]) != "run") return words.size();
  size_t next = 2;
  for (; next < words.size(); ++next) {
    const std::string_view word = words[next];
    if (word == "--seal" || word == "--no-seal") {
      ++next;
    } else if (word != "--collnet" && word != "--mpi" && !word.starts_with("--seal=") &&
               !word.starts_with("--no-seal=")) {
      break;
    }
  }
  if (next >= words.size()) return words.size();
  // CLI11 gets the "--", or an option that it will name as unknown.
  return *words[next] == '-' ? next + 1 : next;
}

int dispatch(std::span<char*> words) {
  CLI::App app("Hushring encrypts what GPU jobs send between nodes.", "hushring");
  app.set_version_flag("--version", "hushring " HUSHRING_VERSION);
  app.require_subcommand(0, 1);
  app.failure_message([](const CLI::App* command, const CLI::Error& error) {
    return "hushring: " + withoutKeys(CLI::FailureMessage::simple(command, error));
  });
  app.footer(
      "Example:\n"
      "  hushring keygen job.key    # once; copy it to every node\n"
      "  HUSHRING_KEY_FILE=job.key hushring run -- torchrun train.py");
  int status = 0;
  const size_t ours = startOfJob(words);
  addKeygen(app, status);
  addPubkey(app, status);
  addRun(app, status, words.subspan(ours));
  addEnv(app, status);
  addDoctor(app, status);
  addReport(app, status);
  addTune(app, status);
  addAggregate(app, status);
  try {
    app.parse(static_cast<int>(ours), words.data());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadCommandLine;
  }
  if (!app.get_subcommands().empty()) return status;
  std::fputs(app.help().c_str(), stderr);
  return kBadCommandLine;
}

}  // namespace
}  // namespace hushring::cli

int main(int argc, char** argv) {
  using namespace hushring;
  setLogSink(cli::logToStandardError);
  try {
    return cli::dispatch({argv, static_cast<size_t>(argc)});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "hushring: error: %s\n", error.what());
    return cli::kFailure;
  }
}
