// For libraries that take a setting only from the environment, while they start.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace hushring {

// Sets a variable while it lives, so that neither the rest of the process nor its children inherit the value.
class ScopedVariable {
 public:
  enum When { kIfSet, kIfUnset };

  ScopedVariable(const char* name, const char* value, When when) : name_(name) {
    if (const char* old = std::getenv(name)) previous_ = old;
    changed_ = previous_.has_value() == (when == kIfSet) && setenv(name, value, 1) == 0;
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() {
    if (changed_) previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_);
  }

 private:
  const char* name_;
  std::optional<std::string> previous_;
  bool changed_ = false;
};

}  // namespace hushring
