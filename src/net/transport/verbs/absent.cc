// Takes the place of this folder's use of libibverbs, in a build without its headers.
#include "base/error.h"
#include "net/transport/verbs/verbs_fabric.h"

namespace hushring::verbs {

Opened openFabric(const std::string&, std::string_view, const Options&, const std::string&) {
  throw Error(Error::kUsage, "this build of Hushring was made without the headers of libibverbs");
}

}  // namespace hushring::verbs
