// Follows the loading of objects, and makes their calls reach the guard where preloading does not.
#pragma once

#include "base/loaded_object.h"

namespace hushring::guard {

// Whether the wrappers get the calls of the object at this address, and can tell that they are its.
bool callsReachGuard(const void* address);

// The object that gets the calls by which the guard would learn of new objects, unless that is the guard.
std::optional<LoadedObject> takerOfHook();

// Where the core should be: beside this library's file, links followed.
const char* corePath();

}  // namespace hushring::guard
