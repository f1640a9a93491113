#include "net/transport/verbs/options.h"

#include <arpa/inet.h>

#include <algorithm>

#include "base/error.h"
#include "net/transport/nccl_configuration.h"

namespace hushring::verbs {
namespace {

constexpr Gid kMappedIpv4 = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF}, kLinkLocal = {0xFE, 0x80};
constexpr unsigned kMappedIpv4Bits = 96, kLinkLocalBits = 64;
// 17 s. A message whose last packet is lost waits this long, so it must not grow with a time-out of hours.
constexpr uint8_t kLongestDefaultAckTimeout = 22;

bool startsWith(const Gid& gid, const Gid& prefix, unsigned bits) {
  for (unsigned bit = 0; bit < bits; ++bit) {
    if ((gid[bit / 8] ^ prefix[bit / 8]) & 0x80 >> bit % 8) return false;
  }
  return true;
}

// NCCL takes -1 for "not set".
template <class T>
void read(const char* name, long long most, T& into) {
  const long long number = ncclNumber(name).value_or(-1);
  if (number == -1) return;
  if (number < 0 || number > most) throw Error(Error::kUsage, name, " is ", number, ", but must be from 0 to ", most);
  into = static_cast<int>(number);
}

// NCCL ignores a range that it cannot parse.
void readRange(Options& options) {
  const std::string text = ncclSetting("NCCL_IB_ADDR_RANGE");
  const size_t slash = text.find('/');
  if (slash == std::string::npos) return;
  const unsigned before = options.ipv6 ? 0 : kMappedIpv4Bits;
  const long bits = std::strtol(text.c_str() + slash + 1, nullptr, 10);
  Gid range = kMappedIpv4;
  if (bits < 0 || bits > 128 - before) return;
  if (inet_pton(options.ipv6 ? AF_INET6 : AF_INET, text.substr(0, slash).c_str(), &range[before / 8]) != 1) return;
  options.range = range;
  options.rangeBits = before + bits;
}

// The shortest with which the NIC's retries outlast an outage of the time-out's length.
uint8_t ackTimeoutFor(std::chrono::nanoseconds timeout, unsigned retries) {
  uint8_t exponent = 14;
  while (exponent < kLongestDefaultAckTimeout && (int64_t{4096} << exponent) * retries < timeout.count()) ++exponent;
  return exponent;
}

}  // namespace

Options Options::fromEnvironment(std::chrono::milliseconds timeout) {
  Options options;
  options.ackTimeout = ackTimeoutFor(timeout, options.retries);
  if (ncclNumber("NCCL_IB_GID_INDEX") >= 0) read("NCCL_IB_GID_INDEX", 255, options.gidIndex);
  read("NCCL_IB_ROCE_VERSION_NUM", 2, options.roceVersion);
  read("NCCL_IB_ROUTABLE_FLID_GID_INDEX", 255, options.routableGidIndex);
  options.ipv6 = ncclSetting("NCCL_IB_ADDR_FAMILY") == "AF_INET6";
  readRange(options);
  read("NCCL_IB_TC", 255, options.trafficClass);
  read("NCCL_IB_SL", 15, options.serviceLevel);
  read("NCCL_IB_PKEY", 65535, options.pkeyIndex);
  // Recipes set these two beyond their fields' widths, which NCCL passes on to a NIC that cuts them off. They mean
  // "long", and 0 is for ever.
  const long long ackTimeout = ncclNumber("NCCL_IB_TIMEOUT").value_or(-1);
  if (ackTimeout >= 0) options.ackTimeout = ackTimeout > 31 ? 0 : ackTimeout;
  if (const long long retries = ncclNumber("NCCL_IB_RETRY_CNT").value_or(-1); retries >= 0) {
    options.retries = std::min<long long>(retries, 7);
  }
  options.relaxedOrdering = ncclNumber("NCCL_IB_PCI_RELAXED_ORDERING") != 0;
  return options;
}

std::optional<int> chooseRoceGid(const std::vector<GidEntry>& table, const Options& options) {
  const auto merit = [&](const GidEntry& entry) {
    const Gid& gid = entry.gid;
    if (gid == Gid{} || gid == kLinkLocal) return -1;
    const bool wanted = startsWith(gid, kMappedIpv4, kMappedIpv4Bits) != options.ipv6 &&
                        !startsWith(gid, kLinkLocal, kLinkLocalBits) &&
                        startsWith(gid, options.range, options.rangeBits);
    return 2 * wanted + (entry.roceVersion == options.roceVersion);
  };
  const auto best = std::ranges::max_element(table, {}, merit);
  if (best == table.end() || merit(*best) < 0) return std::nullopt;
  return best - table.begin();
}

}  // namespace hushring::verbs
