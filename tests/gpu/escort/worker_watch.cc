// Preloaded under softgpu. With WORKERS=none no worker of the escort's or the sweeper's ever runs, and with
// WORKERS=print each one beside a launch is printed with its size. Those of the self-test, which report no status, run.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "kernels/device/worker.h"

extern "C" bool softgpu_drops_launch(const char* kernel, unsigned blocks, void** arguments) {
  if (!std::strstr(kernel, "WorkerExit")) return false;
  const auto& exit = *static_cast<const hushring::WorkerExit*>(arguments[1]);
  const char* const variable = std::getenv("WORKERS");
  const std::string_view wish = variable ? variable : "";
  if (wish == "print" && exit.words) std::fprintf(stderr, "a worker of %u blocks\n", blocks);
  return wish == "none" && exit.status;
}
