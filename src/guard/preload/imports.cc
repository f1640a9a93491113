#include "guard/preload/imports.h"

#include <sys/mman.h>
#include <unistd.h>

namespace hushring::guard {
namespace {

#if defined(__x86_64__)
constexpr uint32_t kAddressRelocations[] = {R_X86_64_JUMP_SLOT, R_X86_64_GLOB_DAT, R_X86_64_64};
#elif defined(__aarch64__)
constexpr uint32_t kAddressRelocations[] = {R_AARCH64_JUMP_SLOT, R_AARCH64_GLOB_DAT, R_AARCH64_ABS64};
#else
#error "the guard knows the relocations of x86-64 and AArch64 only"
#endif

class DynamicSection {
 public:
  explicit DynamicSection(const LoadedObject& object) : base_(object.base) {
    const auto segment = std::ranges::find(object.headers, PT_DYNAMIC, &ElfW(Phdr)::p_type);
    if (segment != object.headers.end()) entries_ = reinterpret_cast<const ElfW(Dyn)*>(base_ + segment->p_vaddr);
  }

  uintptr_t value(ElfW(Sxword) tag) const {
    for (const ElfW(Dyn)* entry = entries_; entry && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  }

  // The loader adds the base to an address, unless the section is read-only.
  template <class T>
  const T* table(ElfW(Sxword) tag) const {
    const uintptr_t address = value(tag);
    return reinterpret_cast<const T*>(address < base_ ? base_ + address : address);
  }

  std::span<const ElfW(Rela)> relocations(ElfW(Sxword) tag, ElfW(Sxword) sizeTag) const {
    return {table<ElfW(Rela)>(tag), value(sizeTag) / sizeof(ElfW(Rela))};
  }

 private:
  uintptr_t base_;
  const ElfW(Dyn) * entries_ = nullptr;
};

bool store(const LoadedObject& object, void** slot, void* function) {
  const ElfW(Phdr)* const segment = object.segmentAt(slot);
  if (!segment || !(segment->p_flags & PF_W)) return false;
  if (*slot == function) return true;
  // The loader protects only the whole pages of RELRO.
  const auto pageBytes = static_cast<uintptr_t>(getpagesize());
  char* const page = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(slot) & -pageBytes);
  const bool readOnly = object.segmentAt(slot, PT_GNU_RELRO) && object.segmentAt(page + pageBytes - 1, PT_GNU_RELRO);
  if (readOnly && mprotect(page, pageBytes, PROT_READ | PROT_WRITE) != 0) return false;
  __atomic_store_n(slot, function, __ATOMIC_RELEASE);
  if (readOnly) mprotect(page, pageBytes, PROT_READ);
  return true;
}

}  // namespace

bool rebindImports(const LoadedObject& object, Replacement replacement) {
  const DynamicSection dynamic(object);
  const auto* const symbols = dynamic.table<ElfW(Sym)>(DT_SYMTAB);
  const auto* const names = dynamic.table<char>(DT_STRTAB);
  const std::span data = dynamic.relocations(DT_RELA, DT_RELASZ);
  bool complete = true;
  // The first DT_RELACOUNT have no symbol, and can be a million.
  for (const std::span table : {dynamic.relocations(DT_JMPREL, DT_PLTRELSZ),
                                data.subspan(std::min(dynamic.value(DT_RELACOUNT), data.size()))}) {
    for (const ElfW(Rela) & relocation : table) {
      if (!std::ranges::count(kAddressRelocations, ELF64_R_TYPE(relocation.r_info)) || relocation.r_addend) continue;
      const ElfW(Sym) & symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx != SHN_UNDEF) continue;
      if (void* const function = replacement(object, names + symbol.st_name)) {
        complete &= store(object, reinterpret_cast<void**>(object.base + relocation.r_offset), function);
      }
    }
  }
  return complete;
}

}  // namespace hushring::guard
