// Streams and ping-pongs. The contenders take turns in the same two processes, so drift hits them alike.
#include <algorithm>
#include <chrono>
#include <csignal>
#include <random>

#include "base/error.h"
#include "probes/contender.h"
#include "probes/net_plugin.h"

namespace hushring::perf {
namespace {

using Clock = std::chrono::steady_clock;

enum class Pattern { kStream, kPingPong };

std::unique_ptr<Contender> connect(const std::string& name, const End& end, Findings& findings) {
  if (name == "hushring") return plugin(end, findings);
  if (name == "c-api") return cApi(end);
  if (name == "tcp") return plainTcp(end, findings);
  if (name == "tls") return tls(end, findings);
  throw Error(Error::kUsage, "the contenders are hushring, c-api, tcp and tls, and not ", name);
}

// One size of one pattern, at one end.
class Course {
 public:
  Course(Pattern pattern, const End& end, size_t bytes)
      : pattern_(pattern),
        end_(end),
        sent_(allocate(bytes, pattern == Pattern::kStream ? NetPlugin::kDepth : 1)),
        received_(allocate(bytes, sent_.count)) {
    std::generate_n(sent_.memory, bytes * sent_.count, std::minstd_rand(bytes));  // the same at both ends
  }
  Course(const Course&) = delete;
  ~Course() {
    std::free(sent_.memory);
    std::free(received_.memory);
  }

  // Seconds, as the first end saw them. Throws unless the right bytes arrived.
  double run(Contender& contender, size_t messages) const {
    const size_t footprint = sent_.bytes * std::min(sent_.count, messages);
    std::fill_n(received_.memory, footprint, 0);
    end_.exchange(true);
    const Clock::time_point start = Clock::now();
    if (pattern_ == Pattern::kStream) {
      end_.first ? contender.send(sent_, messages) : contender.receive(received_, messages);
      end_.exchange(true);
    } else {
      for (size_t i = 0; i < messages; ++i) {
        if (end_.first) contender.send(sent_, 1);
        contender.receive(received_, 1);
        if (!end_.first) contender.send(sent_, 1);
      }
    }
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    if ((!end_.first || pattern_ == Pattern::kPingPong) &&
        std::memcmp(sent_.memory, received_.memory, footprint) != 0) {
      throw Error(Error::kInternal, "the bytes that arrived are not those that were sent");
    }
    const double theirs = end_.exchange(seconds);
    return end_.first ? seconds : theirs;
  }

  // Warms up, and finds how many messages take about `seconds`.
  size_t calibrate(Contender& contender, double seconds) const {
    for (size_t messages = sent_.count;; messages *= 2) {
      const double took = run(contender, messages);
      if (took >= seconds / 3) return std::max<size_t>(messages * seconds / took, sent_.count);
    }
  }

  double figure(size_t messages, double seconds) const {
    return pattern_ == Pattern::kStream ? 1e-9 * messages * sent_.bytes / seconds : 1e6 * seconds / messages / 2;
  }

 private:
  static Slots allocate(size_t bytes, size_t count) {
    constexpr size_t kPage = 4096;
    void* const memory = std::aligned_alloc(kPage, divideRoundingUp(bytes * count, kPage) * kPage);
    if (!memory) throw std::bad_alloc();
    return {static_cast<uint8_t*>(memory), bytes, count};
  }

  Pattern pattern_;
  const End& end_;
  Slots sent_, received_;
};

Findings compare(Pattern pattern, const Options& options) {
  std::signal(SIGPIPE, SIG_IGN);  // OpenSSL writes without MSG_NOSIGNAL
  useThrowAwayKey();
  Findings findings;
  runPair(options, [&](const End& end) {
    findings.facts["congestion_control"] = readSystemFile("/proc/sys/net/ipv4/tcp_congestion_control").value_or("?");
    std::vector<std::unique_ptr<Contender>> contenders;
    for (const std::string& name : options.contenders) contenders.emplace_back() = connect(name, end, findings);

    for (const size_t bytes : options.sizes) {
      const Course course(pattern, end, bytes);
      std::vector<size_t> messages(contenders.size());
      for (size_t i = 0; i < contenders.size(); ++i) messages[i] = course.calibrate(*contenders[i], options.seconds);
      for (unsigned round = 0; round < options.rounds; ++round) {
        for (size_t turn = 0; turn < contenders.size(); ++turn) {
          const size_t i = (round + turn) % contenders.size();
          const double seconds = course.run(*contenders[i], messages[i]);
          findings.samples[bytes][options.contenders[i]].push_back(course.figure(messages[i], seconds));
        }
      }
    }
  });
  return findings;
}

}  // namespace

Findings stream(const Options& options) { return compare(Pattern::kStream, options); }
Findings pingPong(const Options& options) { return compare(Pattern::kPingPong, options); }

}  // namespace hushring::perf
