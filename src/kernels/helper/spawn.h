// Finding the copy helper's program, and starting it where the host program does not notice.
#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace hushring::helper {

// It lies beside the plugin. Throws if it is not there, or may not be run.
std::string findProgram();

// Starts the program in a session of its own, with every signal blocked and `socket` as its standard input. It gets no
// other descriptor, no preloaded library and no HUSHRING_ variable. No wait() of this process ever sees it, and no
// SIGCHLD comes of it. A failure is reported on the socket, as a Reply.
void spawn(std::vector<std::string> arguments, Descriptor socket);

}  // namespace hushring::helper
