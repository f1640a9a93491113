#include "nccl/release.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "base/text.h"

namespace hushring::nccl {
namespace {

// The program or a shared library.
struct LoadedObject {
  const char* path;  // empty for the program
  uintptr_t base;
  std::span<const ElfW(Phdr)> headers;

  bool contains(const void* address) const {
    return std::ranges::any_of(headers, [&](const ElfW(Phdr) & segment) {
      return segment.p_type == PT_LOAD &&
             reinterpret_cast<uintptr_t>(address) - base - segment.p_vaddr < segment.p_memsz;
    });
  }
};

std::optional<LoadedObject> objectAt(const void* address) {
  struct Search {
    const void* address;
    std::optional<LoadedObject> found;
  } search{address};
  const auto visit = [](dl_phdr_info* info, size_t, void* data) {
    auto& state = *static_cast<Search*>(data);
    const LoadedObject object = {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}};
    if (object.contains(state.address)) state.found = object;
    return static_cast<int>(state.found.has_value());
  };
  dl_iterate_phdr(visit, &search);
  return search.found;
}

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

// Takes "2.30.7+cuda13.0", or the same with a suffix before the plus.
std::optional<NcclRelease> parseBanner(std::string_view text) {
  text = text.substr(0, text.find('\0'));
  if (text.find("+cuda") == std::string_view::npos) return std::nullopt;
  const std::vector<std::string_view> parts = split(text.substr(0, text.find_first_not_of("0123456789.")), '.');
  std::array<int, 3> numbers{};
  if (parts.size() < numbers.size()) return std::nullopt;
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<int>(parseCount(parts[i]).value_or(0));
  return NcclRelease{numbers[0], numbers[1], numbers[2]};
}

// Not memmem: in a program built with AddressSanitizer, that ends the process at the padding between two constants.
[[gnu::no_sanitize_address]] const char* pastNextLead(const char* at, const char* end) {
  static constexpr char kLead[] = "NCCL version ";
  for (size_t matched = 0; at < end; ++at) {
    matched = *at == kLead[matched] ? matched + 1 : *at == kLead[0];
    if (matched == sizeof kLead - 1) return at + 1;
  }
  return nullptr;
}

std::optional<NcclRelease> findBanner(const LoadedObject& object) {
  constexpr size_t kLongestBanner = 64;
  for (const ElfW(Phdr) & segment : object.headers) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & (PF_R | PF_W)) != PF_R) continue;
    const auto* at = reinterpret_cast<const char*>(object.base + segment.p_vaddr);
    const char* const end = at + segment.p_filesz;
    while ((at = pastNextLead(at, end))) {
      const std::string_view banner(at, strnlen(at, std::min<size_t>(end - at, kLongestBanner)));
      if (const std::optional<NcclRelease> release = parseBanner(banner)) return release;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<NcclRelease> callingNcclRelease() {
  for (const LoadedObject& object : objectsOnStack()) {
    if (const std::optional<NcclRelease> release = askExportedFunction(object)) return release;
    if (const std::optional<NcclRelease> release = findBanner(object)) return release;
  }
  return std::nullopt;
}

}  // namespace hushring::nccl
