// The socket calls whose outcome depends on the object that makes them.
#pragma once

#include "guard/core_interface.h"

namespace hushring::guard {

// Null, after a warning, if the core cannot be loaded.
const Core* loadCore();

// `caller` is an address in that object.
int listenFor(const void* caller, int socket, int backlog);
int connectFor(const void* caller, int socket, const sockaddr* address, socklen_t size);

}  // namespace hushring::guard
