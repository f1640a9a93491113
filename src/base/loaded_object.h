// The program and the shared libraries of this process. Needs only libc, as the guard's preloaded part uses it.
#pragma once

#include <link.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

namespace hushring {

struct LoadedObject {
  const char* path;  // empty for the program
  uintptr_t base;
  std::span<const ElfW(Phdr)> headers;

  // The segment of this type that holds the address, or null.
  const ElfW(Phdr) * segmentAt(const void* address, ElfW(Word) type = PT_LOAD) const {
    const auto found = std::ranges::find_if(headers, [&](const ElfW(Phdr) & segment) {
      return segment.p_type == type && reinterpret_cast<uintptr_t>(address) - base - segment.p_vaddr < segment.p_memsz;
    });
    return found == headers.end() ? nullptr : &*found;
  }
  bool contains(const void* address) const { return segmentAt(address); }
  // An address that it contains.
  const void* start() const {
    return reinterpret_cast<const void*>(base + std::ranges::find(headers, PT_LOAD, &ElfW(Phdr)::p_type)->p_vaddr);
  }

  // What follows "NCCL version " in the banner that NCCL logs, such as "2.30.7+cuda13.0", or nothing. The banner
  // remains when NCCL is linked statically and hidden. This reads all of the object's constants.
  std::string_view ncclBanner() const {
    constexpr size_t kLongestBanner = 64;
    for (const ElfW(Phdr) & segment : headers) {
      if (segment.p_type != PT_LOAD || (segment.p_flags & (PF_R | PF_W)) != PF_R) continue;
      const auto* at = reinterpret_cast<const char*>(base + segment.p_vaddr);
      const char* const end = at + segment.p_filesz;
      while ((at = pastNextLead(at, end))) {
        const std::string_view text(at, strnlen(at, std::min<size_t>(end - at, kLongestBanner)));
        if (text.find("+cuda") != std::string_view::npos && text[0] >= '0' && text[0] <= '9') return text;
      }
    }
    return {};
  }

 private:
  // Not memmem: in a program built with AddressSanitizer, that ends the process at the padding between two constants.
  [[gnu::no_sanitize_address]] static const char* pastNextLead(const char* at, const char* end) {
    static constexpr char kLead[] = "NCCL version ";
    for (size_t matched = 0; at < end; ++at) {
      matched = *at == kLead[matched] ? matched + 1 : *at == kLead[0];
      if (matched == sizeof kLead - 1) return at + 1;
    }
    return nullptr;
  }
};

// The first object, in the order of loading, that satisfies the predicate.
template <class Predicate>
std::optional<LoadedObject> findLoadedObject(Predicate wanted) {
  struct Search {
    Predicate& wanted;
    std::optional<LoadedObject> found;
  } search{wanted};
  const auto visit = [](dl_phdr_info* info, size_t, void* data) {
    auto& state = *static_cast<Search*>(data);
    const LoadedObject object = {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}};
    if (state.wanted(object)) state.found = object;
    return static_cast<int>(state.found.has_value());
  };
  dl_iterate_phdr(visit, &search);
  return search.found;
}

inline std::optional<LoadedObject> objectAt(const void* address) {
  return findLoadedObject([address](const LoadedObject& object) { return object.contains(address); });
}

}  // namespace hushring
