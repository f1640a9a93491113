// Compiled as C++14, with no other header.
#include <hushring/hushring.hpp>

static_assert(__cplusplus == 201402L, "the standard that the header promises");
static_assert(std::is_nothrow_move_constructible<hushring::Comm>::value, "a vector can hold communicators");
static_assert(std::is_nothrow_move_constructible<hushring::Request>::value, "and requests");
static_assert(!std::is_copy_constructible<hushring::Request>::value, "a request has one owner");
