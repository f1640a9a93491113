#include "nccl/release.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "base/loaded_object.h"
#include "base/text.h"

namespace hushring::nccl {
namespace {

std::vector<LoadedObject> objectsOnStack() {
  std::array<void*, 64> frames{};
  std::vector<LoadedObject> objects;
  for (const void* frame : std::span(frames).first(backtrace(frames.data(), frames.size()))) {
    if (std::ranges::any_of(objects, [&](const LoadedObject& known) { return known.contains(frame); })) continue;
    if (const std::optional<LoadedObject> object = objectAt(frame)) objects.push_back(*object);
  }
  return objects;
}

std::optional<NcclRelease> askExportedFunction(const LoadedObject& object) {
  void* const library = dlopen(*object.path ? object.path : nullptr, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return std::nullopt;
  void* const function = dlsym(library, "ncclGetVersion");
  dlclose(library);
  int code = 0;
  // dlsym also searches the object's dependencies.
  if (!object.contains(function) || reinterpret_cast<int (*)(int*)>(function)(&code) != 0) return std::nullopt;
  return NcclRelease{code / 10000, code / 100 % 100, code % 100};
}

std::optional<NcclRelease> parseBanner(std::string_view text) {
  const std::vector<std::string_view> parts = split(text.substr(0, text.find_first_not_of("0123456789.")), '.');
  std::array<int, 3> numbers{};
  if (parts.size() < numbers.size()) return std::nullopt;
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<int>(parseCount(parts[i]).value_or(0));
  return NcclRelease{numbers[0], numbers[1], numbers[2]};
}

std::optional<NcclRelease> releaseIn(const LoadedObject& object) {
  const std::optional<NcclRelease> release = askExportedFunction(object);
  return release ? release : parseBanner(object.ncclBanner());
}

}  // namespace

std::optional<NcclRelease> callingNcclRelease() {
  for (const LoadedObject& object : objectsOnStack()) {
    if (const std::optional<NcclRelease> release = releaseIn(object)) return release;
  }
  return std::nullopt;
}

const void* callingNccl() {
  for (const LoadedObject& object : objectsOnStack()) {
    if (releaseIn(object)) return object.start();
  }
  return nullptr;
}

}  // namespace hushring::nccl
