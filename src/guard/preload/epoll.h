// Carries epoll registrations over to a stand-in. The kernel ties them to the socket, and not to its number.
#pragma once

#include <sys/epoll.h>

namespace hushring::guard {

void rememberRegistration(int epoll, int descriptor, const epoll_event& event);

// See Host::replace.
int replaceDescriptor(int descriptor, int with);

}  // namespace hushring::guard
