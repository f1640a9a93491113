// The one exception type. Its kind tells the caller what to do next; its message names the cause.
#pragma once

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "base/text.h"

namespace hushring {

class Error : public std::runtime_error {
 public:
  enum Kind {
    kUsage,           // a setting, a key or an argument is wrong
    kSystem,          // this machine refused or ran out of something
    kRemote,          // the peer or the path to it failed
    kAuthentication,  // bytes were changed on the way
    kCuda,
    kInternal,
  };

  template <class... Parts>
  Error(Kind kind, const Parts&... parts) : std::runtime_error(concat(parts...)), kind_(kind) {}

  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

inline std::string describeErrno(int number = errno) {
  const std::string text = std::generic_category().message(number);
  return number == EMFILE ? text + " (raise the limit with `ulimit -n`)" : text;
}

// The exception being handled, as an Error. Only inside a catch block.
inline Error currentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {Error::kSystem, "out of memory"};
  } catch (const std::system_error& error) {
    return {Error::kSystem, error.what()};
  } catch (const std::exception& error) {
    return {Error::kInternal, error.what()};
  } catch (...) {
    return {Error::kInternal, "an exception of unknown type"};
  }
}

}  // namespace hushring
