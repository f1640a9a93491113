#include "plugin/device_mode.h"

#include "base/error.h"

namespace hushring::plugin {

EngineDecision decideEngine(const Settings& settings, int) {
  if (settings.engine == EngineChoice::kDevice) throw Error(Error::kUsage, "this build has no device engine");
  return {false, "this build has no device engine"};
}
const Gpu& currentGpu(const Settings&) { throw Error(Error::kUsage, "this build has no device engine"); }
void requireEscort(const Gpu&) {}
unsigned visibleGpus() noexcept { return 0; }

}  // namespace hushring::plugin
