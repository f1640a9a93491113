#include "base/trace.h"

#include <nvtx3/nvToolsExt.h>

namespace hushring {
namespace {

// The NVTX domain, or null when no profiler is attached.
nvtxDomainHandle_t domain() {
  static const auto handle = nvtxDomainCreateA("hushring");
  return handle;
}

}  // namespace

void TraceRange::start(const char* name) noexcept {
  if (!domain()) return;
  end();
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  id_ = nvtxDomainRangeStartEx(domain(), &attributes);
  open_ = true;
}

void TraceRange::end() noexcept {
  if (open_) nvtxDomainRangeEnd(domain(), id_);
  open_ = false;
}

}  // namespace hushring
