// Counts the instructions that the calling thread executes in user mode, exactly, by stepping through them. Other
// threads run at full speed, which an emulated GPU needs and Valgrind would not allow. Only on x86-64, as softgpu is.
#pragma once

#include <cstdint>
#include <functional>

namespace hushring::perf {

// An instruction with a repeat prefix counts once.
uint64_t instructionsIn(const std::function<void()>& body);
// Leaves out the code of the program or library that holds this function.
void leaveOutModuleOf(void* function);
// From within the body: what lies between a call with true and one with false is left out. Elsewhere it does nothing.
void leaveOutInstructions(bool leaving);

}  // namespace hushring::perf
