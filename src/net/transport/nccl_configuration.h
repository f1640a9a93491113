// NCCL's variables as NCCL finds them: in the environment, and else in its nccl.conf files.
#pragma once

#include <map>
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

}  // namespace hushring
