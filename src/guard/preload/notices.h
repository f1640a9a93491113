// Tells the user what the guard leaves in clear.
#pragma once

#include <initializer_list>

#include "guard/preload/coverage.h"

namespace hushring::guard {

// Joins the parts into a line on standard error, unless this process has printed that line before. Preserves errno.
void warnOnce(std::initializer_list<std::string_view> parts);

// The two may come in either order: a library is named once it has connected to an address that is a node's.
void noteNode(const Endpoint& node);
void noteConnectionInClear(const Library& library, const Endpoint& peer);

// Names a library that reaches other nodes without sockets.
void noteLoaded(const LoadedObject& object);

// For the stats.
void noteCovered(std::string_view library);
void noteUncovered(std::string_view what);

}  // namespace hushring::guard
