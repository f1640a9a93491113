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

  // No entry has the table's length. The hash table gives it, by the end of its last chain.
  std::span<const ElfW(Sym)> symbols() const {
    const auto* const first = table<ElfW(Sym)>(DT_SYMTAB);
    if (value(DT_HASH)) return {first, table<uint32_t>(DT_HASH)[1]};
    if (!value(DT_GNU_HASH)) return {};
    const auto* const header = table<uint32_t>(DT_GNU_HASH);
    const uint32_t firstHashed = header[1];
    const auto* const pastFilter = reinterpret_cast<const ElfW(Addr)*>(header + 4) + header[2];
    const std::span buckets(reinterpret_cast<const uint32_t*>(pastFilter), header[0]);
    uint32_t last = buckets.empty() ? 0 : std::ranges::max(buckets);
    if (last < firstHashed) return {};
    while (!(buckets.data()[buckets.size() + last - firstHashed] & 1)) ++last;
    return {first, last + 1};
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

// Stores what `replacement(symbol, slot)` returns, unless that is null, in each slot that holds a symbol's address.
template <class Function>
bool rebindSlots(const LoadedObject& object, const DynamicSection& dynamic, Function replacement) {
  const auto* const symbols = dynamic.table<ElfW(Sym)>(DT_SYMTAB);
  const std::span data = dynamic.relocations(DT_RELA, DT_RELASZ);
  bool complete = true;
  // The first DT_RELACOUNT have no symbol, and can be a million.
  for (const std::span table : {dynamic.relocations(DT_JMPREL, DT_PLTRELSZ),
                                data.subspan(std::min(dynamic.value(DT_RELACOUNT), data.size()))}) {
    for (const ElfW(Rela) & relocation : table) {
      if (!std::ranges::count(kAddressRelocations, ELF64_R_TYPE(relocation.r_info)) || relocation.r_addend) continue;
      auto* const slot = reinterpret_cast<void**>(object.base + relocation.r_offset);
      if (void* const function = replacement(symbols[ELF64_R_SYM(relocation.r_info)], slot)) {
        complete &= store(object, slot, function);
      }
    }
  }
  return complete;
}

bool isFunction(const ElfW(Sym) & symbol) {
  return symbol.st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol.st_info) == STT_FUNC;
}

const ElfW(Sym) * findFunction(const LoadedObject& object, std::string_view name) {
  const DynamicSection dynamic(object);
  const auto* const names = dynamic.table<char>(DT_STRTAB);
  for (const ElfW(Sym) & symbol : dynamic.symbols()) {
    if (isFunction(symbol) && names[symbol.st_name] == name[0] && names + symbol.st_name == name) return &symbol;
  }
  return nullptr;
}

// The loader adds the base to the value, and the sum may wrap.
bool moveSymbol(const LoadedObject& object, const ElfW(Sym) & symbol, void* function) {
  auto* const value = const_cast<ElfW(Addr)*>(&symbol.st_value);
  const ElfW(Phdr)* const segment = object.segmentAt(value);
  if (!segment) return false;
  const int access = PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
  const auto pageBytes = static_cast<uintptr_t>(getpagesize());
  void* const page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(value) & -pageBytes);
  if (mprotect(page, pageBytes, access | PROT_WRITE) != 0) return false;
  __atomic_store_n(value, reinterpret_cast<uintptr_t>(function) - object.base, __ATOMIC_RELEASE);
  mprotect(page, pageBytes, access);
  return true;
}

}  // namespace

bool rebindImports(const LoadedObject& object, Replacement replacement) {
  const DynamicSection dynamic(object);
  const auto* const names = dynamic.table<char>(DT_STRTAB);
  return rebindSlots(object, dynamic, [&](const ElfW(Sym) & symbol, void**) {
    return symbol.st_shndx == SHN_UNDEF ? replacement(object, names + symbol.st_name) : nullptr;
  });
}

void* definitionIn(const LoadedObject& object, std::string_view name) {
  const ElfW(Sym)* const symbol = findFunction(object, name);
  return symbol ? reinterpret_cast<void*>(object.base + symbol->st_value) : nullptr;
}

void forEachDefinition(const LoadedObject& object, void (*visit)(const LoadedObject&, std::string_view name, void*)) {
  const DynamicSection dynamic(object);
  for (const ElfW(Sym) & symbol : dynamic.symbols()) {
    if (!isFunction(symbol)) continue;
    visit(object, dynamic.table<char>(DT_STRTAB) + symbol.st_name,
          reinterpret_cast<void*>(object.base + symbol.st_value));
  }
}

bool redirectFunction(const LoadedObject& library, std::string_view name, void* function, const LoadedObject& exempt) {
  const ElfW(Sym)* const symbol = findFunction(library, name);
  if (!symbol) return true;
  const void* const old = reinterpret_cast<void*>(library.base + symbol->st_value);
  bool complete = moveSymbol(library, *symbol, function);
  findLoadedObject([&](const LoadedObject& object) {
    if (object.start() == exempt.start()) return false;
    complete &= rebindSlots(object, DynamicSection(object),
                            [&](const ElfW(Sym) &, void** slot) { return *slot == old ? function : nullptr; });
    return false;
  });
  return complete;
}

}  // namespace hushring::guard
