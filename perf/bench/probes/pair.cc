#include "probes/pair.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring::perf {
namespace {

// Four offloaded packets: enough to hold the rate, and too few to hide the start of a message.
constexpr const char* kBurst = "256kb";

bool succeeds(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): the commands are our own
  return std::system(("PATH=$PATH:/usr/sbin:/sbin; " + command).c_str()) == 0;
}

bool store(const char* path, const std::string& text) {
  const Descriptor file(::open(path, O_WRONLY | O_CLOEXEC));
  return file && write(file.get(), text.data(), text.size()) == std::ssize(text);
}

// In a user namespace, where that is what it takes.
void becomeRoot() {
  const std::string user = concat("0 ", geteuid(), " 1"), group = concat("0 ", getegid(), " 1");
  if (geteuid() == 0 || unshare(CLONE_NEWUSER) != 0) return;
  if (!store("/proc/self/setgroups", "deny") || !store("/proc/self/uid_map", user) ||
      !store("/proc/self/gid_map", group)) {
    throw Unavailable{"cannot map this user into a user namespace: " + describeErrno()};
  }
}

bool enterOwnNetwork() {
  if (unshare(CLONE_NEWNET | CLONE_NEWNS) != 0) return false;
  // So that /sys/class/net describes the new network. Without it the plugin only assumes a speed.
  if (mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0) mount("sysfs", "/sys", "sysfs", 0, nullptr);
  store("/proc/sys/net/ipv4/tcp_congestion_control", "reno");  // the findings say what took effect
  if (!succeeds("ip link set lo up")) throw Unavailable{"`ip` of iproute2 is missing or failed"};
  return true;
}

std::string railName(const End& end, unsigned rail) { return concat("bench", 2 * rail + !end.first); }

void buildLink(const End& end, pid_t second, unsigned gigabits, unsigned rail) {
  const std::string name = railName(end, rail);
  const auto both = [&](bool ours) { return end.exchange(ours) && ours; };
  if (!both(!end.first ||
            succeeds(concat("ip link add ", name, " type veth peer name bench", 2 * rail + 1, " netns ", second))) ||
      !both(succeeds(concat("ip address add 192.0.2.", 4 * rail + (end.first ? 1 : 2), "/30 dev ", name,
                            " && ip link set ", name, " up && tc qdisc add dev ", name, " root tbf rate ", gigabits,
                            "gbit burst ", kBurst, " latency 50ms")))) {
    throw Unavailable{"this kernel offers no veth pair with a tbf queue"};
  }
}

// The kernel takes up to a second to mark a new link as running.
Address addressOf(const std::string& name) {
  for (int attempt = 0; attempt < 300; ++attempt, usleep(10'000)) {
    for (const Interface& interface : systemInterfaces()) {
      if (interface.name == name && !interface.address.ipv6) return interface.address;
    }
  }
  throw Error(Error::kSystem, name, " did not come up");
}

void buildLinks(End& end, pid_t second, const Options& options) {
  if (!end.first && !enterOwnNetwork()) throw Error(Error::kSystem, "unshare: ", describeErrno());
  end.interface = railName(end, 0);
  end.exchange(true);
  for (unsigned rail = 0; rail < options.rails; ++rail) buildLink(end, second, options.gigabits, rail);
  for (unsigned rail = 0; rail < options.rails; ++rail) addressOf(railName(end, rail));
}

}  // namespace

void End::exchangeBytes(Bytes bytes) const {
  if (send(side.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes) ||
      recv(side.get(), bytes.data(), bytes.size(), MSG_WAITALL) != std::ssize(bytes)) {
    throw Error(Error::kRemote, "the other end has left");
  }
}

void pin(unsigned index, unsigned cores) {
  if (cores == 0) return;
  cpu_set_t allowed, chosen;
  CPU_ZERO(&chosen);
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) throw Error(Error::kSystem, describeErrno());
  for (unsigned cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed) && seen++ / cores == index) CPU_SET(cpu, &chosen);
  }
  if (CPU_COUNT(&chosen) < static_cast<int>(cores)) throw Unavailable{concat("needs ", (index + 1) * cores, " cores")};
  if (sched_setaffinity(0, sizeof chosen, &chosen) != 0) throw Error(Error::kSystem, describeErrno());
}

void runPair(const Options& options, const std::function<void(const End&)>& body) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) < 2.0 * options.coresPerEnd) {
    throw Unavailable{concat("needs ", 2 * options.coresPerEnd, " cores")};
  }
  becomeRoot();
  if (!enterOwnNetwork() && options.gigabits) {
    throw Unavailable{"making network namespaces takes CAP_SYS_ADMIN or unprivileged user namespaces"};
  }
  int sides[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sides) != 0) throw Error(Error::kSystem, describeErrno());
  const pid_t second = fork();
  if (second < 0) throw Error(Error::kSystem, "fork: ", describeErrno());
  End end{second > 0, Descriptor(sides[second == 0]), "lo"};
  close(sides[second > 0]);

  const auto run = [&] {
    if (options.gigabits) buildLinks(end, second, options);
    end.address = addressOf(end.interface);
    pin(end.first ? 0 : 1, options.coresPerEnd);
    body(end);
  };
  if (end.first) {
    run();
    int status = 0;
    if (waitpid(second, &status, 0) != second || status != 0) throw Error(Error::kRemote, "the other end failed");
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    run();
    _exit(0);
  } catch (const Unavailable&) {  // NOLINT(bugprone-empty-catch): the first end reports it
  } catch (const std::exception& error) {
    std::fprintf(stderr, "probe: second end: %s\n", error.what());
  }
  _exit(1);
}

}  // namespace hushring::perf
