#include "fronts/api/job.h"

#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <random>
#include <thread>

namespace hushring::test {
namespace {

namespace fs = std::filesystem;

constexpr unsigned kLongestRunSeconds = 240;

fs::path entry(void* folder, std::string key) {
  std::ranges::replace(key, '/', '-');
  return *static_cast<fs::path*>(folder) / key;
}

int setInFolder(void* folder, const char* key, const void* value, size_t bytes) {
  const fs::path path = entry(folder, key), draft = path.string() + ".draft";
  std::ofstream(draft).write(static_cast<const char*>(value), static_cast<std::streamsize>(bytes));
  return rename(draft.c_str(), path.c_str());
}

int getFromFolder(void* folder, const char* key, void* value, size_t bytes, int) {
  return std::ifstream(entry(folder, key)).read(static_cast<char*>(value), static_cast<std::streamsize>(bytes)) ? 0 : 1;
}

uint64_t numberAfter(const std::string& label, const fs::path& path) {
  std::ifstream file(path);
  uint64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == label && file >> number) return number;
  }
  throw std::runtime_error(path.string() + " has no " + label);
}

void dropCallersSettings() {
  std::vector<std::string> names;
  for (char** each = environ; *each; ++each) {
    const std::string_view text = *each;
    if (text.starts_with("HUSHRING_") || text.starts_with("NCCL_")) names.emplace_back(text.substr(0, text.find('=')));
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

std::string freeAddress() {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t bytes = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  // It stays bound, or the kernel could give the port to a rank's own listener before rank 0 takes it.
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), reusable = 1;
  setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &reusable, sizeof reusable);
  if (bind(probe, generic, bytes) != 0 || getsockname(probe, generic, &bytes) != 0) throw std::runtime_error("no port");
  return "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
}

std::function<void(Applicant&)> joined(const std::function<void(Comm&)>& body) {
  return [&body](Applicant& applicant) {
    Comm comm(applicant.config);
    body(comm);
  };
}

}  // namespace

struct Job::Shared {
  std::array<std::atomic<int>, 8> arrivals;
  std::array<std::atomic<uint64_t>, 64> notes;
};

Job::Job(std::string hosts)
    : hosts_(std::move(hosts)),
      shared_(static_cast<Shared*>(
          mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
  std::string pattern = fs::temp_directory_path() / "api-test-XXXXXX";
  if (shared_ == MAP_FAILED || !mkdtemp(pattern.data())) throw std::runtime_error("cannot set up a job");
  folder_ = pattern;
  set("NCCL_SOCKET_IFNAME", "lo").set("HUSHRING_KEY_FILE", key("job")).set("HUSHRING_STATS_FILE", folder_ / "stats-%p");
}

Job::~Job() {
  munmap(shared_, sizeof(Shared));
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

Job& Job::set(const std::string& name, const std::string& value, int rank) {
  variables_.push_back({name, value, rank});
  return *this;
}

Job& Job::byAddress() {
  address_ = freeAddress();
  return *this;
}

Job& Job::withGpu() {
  device_ = 0;
  return set("HUSHRING_POOL_BYTES", "32M");
}

Job& Job::doom(int rank) {
  doomed_ = rank;
  return *this;
}

std::string Job::key(const std::string& name) const {
  const fs::path path = folder_ / (name + ".key");
  if (!fs::exists(path)) {
    std::random_device random;
    std::string text;
    while (text.size() < 42) text += static_cast<char>('a' + random() % 26);
    std::ofstream(path) << text << "A=\n";
    fs::permissions(path, fs::perms::owner_read);
  }
  return path;
}

void Job::play(int rank, const std::function<void(Applicant&)>& body) {
  SCOPED_TRACE("rank " + std::to_string(rank) + " of " + hosts_);
  const std::string host(1, hosts_[rank]);
  const hushring_store store{&folder_, setInFolder, getFromFolder};
  Applicant applicant{rank, HUSHRING_CONFIG_INIT};
  applicant.config.rank = rank;
  applicant.config.size = size();
  applicant.config.device = device_;
  applicant.config.host_id = host.c_str();
  if (address_.empty()) {
    applicant.config.store = &store;
  } else {
    applicant.config.address = address_.c_str();
  }
  try {
    body(applicant);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

void Job::fork(int processes, const std::function<void(int)>& body) {
  const bool failedBefore = testing::Test::HasFailure();
  std::vector<pid_t> children;
  for (int index = 0; index < processes; ++index) {
    std::fflush(nullptr);
    const pid_t child = ::fork();
    ASSERT_GE(child, 0);
    children.push_back(child);
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(kLongestRunSeconds);
    dropCallersSettings();
    for (const Variable& each : variables_) {
      if (each.rank == kAll || each.rank == index) setenv(each.name.c_str(), each.value.c_str(), 1);
    }
    body(index);
    std::exit(testing::Test::HasFailure() && !failedBefore);
  }
  for (int index = 0; index < processes; ++index) {
    int status = -1;
    if (index == doomed_) continue;
    waitpid(children[index], &status, 0);
    EXPECT_EQ(status, 0) << "the wait status of process " << index << " of " << hosts_;
  }
  if (doomed_ >= 0) {
    kill(children[doomed_], SIGKILL);
    waitpid(children[doomed_], nullptr, 0);
  }
}

void Job::inThreads(const std::function<void(Applicant&)>& body) {
  fork(1, [&](int) {
    std::vector<std::jthread> threads(size());
    for (int rank = 0; rank < size(); ++rank) threads[rank] = std::jthread([&, rank] { play(rank, body); });
  });
}

void Job::inProcesses(const std::function<void(Applicant&)>& body) {
  fork(size(), [&](int rank) { play(rank, body); });
}

void Job::inThreads(const std::function<void(Comm&)>& body) { inThreads(joined(body)); }
void Job::inProcesses(const std::function<void(Comm&)>& body) { inProcesses(joined(body)); }

void Job::arrive(int point) { ++shared_->arrivals.at(point); }

void Job::await(int arrivals, int point) {
  for (int tries = 0; shared_->arrivals.at(point) < arrivals; ++tries) {
    if (tries == 30'000) throw std::runtime_error("another rank never came to point " + std::to_string(point));
    sleepFor(0.002);
  }
}

std::atomic<uint64_t>& Job::note(int rank) { return shared_->notes.at(rank); }

Aggregator::Aggregator() : address_(freeAddress()), process_(::fork()) {
  if (process_ < 0) throw std::runtime_error("cannot fork");
  if (process_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dropCallersSettings();
  execl(HUSHRING_COMMAND, "hushring", "aggregate", "--listen", address_.c_str(), nullptr);
  _exit(1);
}

Aggregator::~Aggregator() {
  int status = -1;
  kill(process_, SIGTERM);
  waitpid(process_, &status, 0);
  EXPECT_EQ(status, 0) << "the aggregator's wait status";
}

uint64_t counter(const std::string& name) {
  const char* const pattern = std::getenv("HUSHRING_STATS_FILE");
  const fs::path folder = fs::path(pattern ? pattern : "").parent_path(), key = folder / "job.key";
  hushring_config alone = HUSHRING_CONFIG_INIT;
  alone.rank = 0;
  alone.size = 1;
  alone.name = "writes the counters as it ends";
  alone.key_file = key.c_str();
  {
    const Comm ending(alone);
  }
  return numberAfter('"' + name + "\":", folder / ("stats-" + std::to_string(getpid())));
}

uint64_t processStatus(const std::string& name) { return numberAfter(name + ':', "/proc/self/status"); }

void sleepFor(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

testing::AssertionResult fails(hushring_status status, const std::vector<std::string>& phrases,
                               const std::function<void()>& call) {
  try {
    call();
  } catch (const Failure& failure) {
    const std::string message = failure.what();
    const auto holds = [&](const std::string& phrase) { return message.find(phrase) != std::string::npos; };
    return testing::AssertionResult(failure.status() == status && std::ranges::all_of(phrases, holds))
           << "status " << failure.status() << ": " << message;
  }
  return testing::AssertionFailure() << "it succeeded";
}

}  // namespace hushring::test
