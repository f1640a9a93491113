// NCCL's variables as NCCL finds them: in the environment, and else in its nccl.conf files.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace hushring {

// The variables in one such file. Nothing is trimmed but a line's end, and the first of a name counts.
std::map<std::string, std::string> parseNcclConfiguration(std::string_view text);

// Those of NCCL_CONF_FILE, or without it of ~/.nccl.conf, and then those of /etc/nccl.conf. A file that cannot be read
// counts as empty.
std::map<std::string, std::string> ncclConfiguration();

// Untrimmed, and empty if unset. A variable in the environment hides the files' even if it is empty.
std::string ncclSetting(const char* name);
// In decimal, octal or hexadecimal, with anything after the digits ignored. Nothing if it is unset or has no digits.
std::optional<long long> ncclNumber(const char* name);

// Hushring sets NCCL_IB_DISABLE=1 to stop NCCL's own back ends. Unless socketsWanted(), it first sets this variable to
// 1, so that the transport and any child process can tell that value from a user's.
inline constexpr const char* kOwnIbDisable = "HUSHRING_OWN_IB_DISABLE";
// Whether the user has kept the job off RDMA, with NCCL_NET=Socket or an NCCL_IB_DISABLE of their own.
bool socketsWanted();

}  // namespace hushring
