#include "nccl/broken_handle.h"

#include <algorithm>

#include "base/machine.h"

namespace hushring::nccl {
namespace {

constexpr std::string_view kMagic = "hushfail";
constexpr size_t kHostBytes = 16;

void put(Bytes field, std::string_view text) {
  std::ranges::fill(field, 0);
  std::ranges::copy(text.substr(0, field.size()), field.begin());
}

std::string textIn(ConstBytes field) {
  const std::string_view text = asText(field);
  const size_t end = text.find('\0');
  return printable(text.substr(0, end)) + (end == std::string_view::npos ? "..." : "");
}

}  // namespace

void writeBrokenHandle(Bytes handle, const Error& cause) {
  put(handle.first(kMagic.size()), kMagic);
  put(handle.subspan(kMagic.size(), kHostBytes), hostName());
  put(handle.subspan(kMagic.size() + kHostBytes), cause.what());
}

void refuseBrokenHandle(ConstBytes handle) {
  if (!asText(handle).starts_with(kMagic)) return;
  throw Error(Error::kRemote, "a rank on ", textIn(handle.subspan(kMagic.size(), kHostBytes)),
              " cannot use Hushring, and its log says why: ", textIn(handle.subspan(kMagic.size() + kHostBytes)));
}

}  // namespace hushring::nccl
