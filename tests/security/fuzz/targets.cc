// The targets are headers of this one file, since compiling the library's own headers is most of their cost.
#include "base/log.h"
#include "security/fuzz/targets/aggregator.h"
#include "security/fuzz/targets/guard.h"
#include "security/fuzz/targets/handle.h"
#include "security/fuzz/targets/handshake.h"
#include "security/fuzz/targets/key_file.h"
#include "security/fuzz/targets/profile.h"
#include "security/fuzz/targets/record.h"
#include "security/fuzz/targets/rendezvous.h"
#include "security/fuzz/targets/settings.h"

namespace hushring::fuzz {
namespace {

// The library's threads catch what their handlers let through, and only log it.
void inspectLog(LogLevel, const char* message) noexcept {
  requireFitForLog(message);
  const std::string_view text = message;
  if (text.starts_with("in the background: ") || text.starts_with("thread ")) fail("no exception is lost", message);
}

}  // namespace

bool Target::run(ConstBytes bytes) const {
  setLogSink(inspectLog);
  resetSandbox();
  Input input(bytes);
  return body(input);
}

std::span<const Target> targets() {
  static constexpr Target kTargets[] = {
      {"handle", handle::run, handle::seeds},
      {"handshake", handshake::run, handshake::seeds},
      {"record", record::run, record::seeds},
      {"guard", guarded::run, guarded::seeds},
      {"rendezvous", rendezvous::run, rendezvous::seeds, rendezvous::findings},
      {"aggregator", aggregation::run, aggregation::seeds},
      {"profile", profile::run, profile::seeds},
      {"key-file", key_file::run, key_file::seeds},
      {"settings", environment::run, environment::seeds},
  };
  return kTargets;
}

}  // namespace hushring::fuzz
