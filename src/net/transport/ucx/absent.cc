// Takes the place of this folder in a build without UCX's headers.
#include "base/error.h"
#include "net/transport/ucx/ucx_fabric.h"

namespace hushring::ucx {

Opened openFabric(const std::string&, const std::vector<Interface>&, bool, std::string_view,
                  std::chrono::milliseconds) {
  throw Error(Error::kUsage, "this build of Hushring was made without UCX's headers, of 1.13 or later");
}

}  // namespace hushring::ucx
