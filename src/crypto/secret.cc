#include "crypto/secret.h"

#include <sys/random.h>
#include <unistd.h>

#include "base/error.h"

namespace hushring {

bool equalInConstantTime(ConstBytes a, ConstBytes b) noexcept {
  if (a.size() != b.size()) return false;
  unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    difference |= a[i] ^ b[i];
    asm("" : "+r"(difference));  // hidden from the optimiser, which could otherwise stop early
  }
  return difference == 0;
}

// From the kernel each time: there is no state for a fork to repeat.
void fillRandom(Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t got = TEMP_FAILURE_RETRY(getrandom(bytes.data(), bytes.size(), 0));
    if (got < 0) throw Error(Error::kSystem, "cannot get random bytes: ", describeErrno());
    bytes = bytes.subspan(got);
  }
}

}  // namespace hushring
