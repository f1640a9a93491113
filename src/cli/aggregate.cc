#include <sys/resource.h>

#include <csignal>

#include "base/log.h"
#include "base/stats.h"
#include "cli/commands.h"
#include "coll/aggregator/server.h"
#include "coll/bootstrap/rendezvous.h"

namespace hushring::cli {
namespace {

// Descriptors reserved for sockets that have not joined a team: two thirds for those whose handshake has been answered,
// and the rest for those still in the handshake.
constexpr rlim_t kSpareDescriptors = 384;

aggregator::Server::Limits limitsWith(uint64_t memoryBytes) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  const rlim_t descriptors = setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
  const rlim_t spare = std::min(kSpareDescriptors, descriptors / 2);
  return {.memoryBytes = memoryBytes, .connections = descriptors - spare, .candidates = spare * 2 / 3};
}

}  // namespace

int aggregate(const AggregateOptions& options) {
  const std::optional<HostAndPort> listen = parseHostAndPort(options.listen);
  if (!listen) throw Error(Error::kUsage, "--listen is \"", printable(options.listen), "\", but must be HOST:PORT");
  const std::optional<uint64_t> memory = parseSize(options.memory);
  if (!memory || *memory < aggregator::Team::bytesFor(2)) {
    throw Error(Error::kUsage, "--memory is \"", printable(options.memory), "\", but must be a size of at least ",
                aggregator::Team::bytesFor(2) >> 10, 'K');
  }
  const std::string& keyFile = settings().aggregatorKeyFile;
  if (!settings().keyFile.empty() || settings().keyInEnvironment) {
    logWarning("a job key is set here and is not read. An aggregator needs none, and its machine should have none");
  }
  startStats(settings());

  sigset_t endings;
  sigemptyset(&endings);
  for (const int signal : {SIGINT, SIGTERM}) sigaddset(&endings, signal);
  pthread_sigmask(SIG_BLOCK, &endings, nullptr);

  const aggregator::Server server(resolve(*listen), aggregator::admissionKey(keyFile), settings(), limitsWith(*memory));
  logInfo("aggregating on ", server.address().text(), " for ",
          keyFile.empty() ? "anyone, as HUSHRING_AGGREGATOR_KEY_FILE is not set" : "those who hold its key");
  int received = 0;
  sigwait(&endings, &received);
  return 0;
}

}  // namespace hushring::cli
