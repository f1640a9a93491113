// Follows the loading of objects, and makes their calls reach the guard where preloading does not.
#pragma once

namespace hushring::guard {

// Whether the wrappers get the calls of the object at this address, and can tell that they are its.
bool callsReachGuard(const void* address);

// Where the core should be: beside this library's file, links followed.
const char* corePath();

}  // namespace hushring::guard
