// Points a loaded object's imports, or the functions that it exports, at other functions.
#pragma once

#include "base/loaded_object.h"

namespace hushring::guard {

// The function that should take the place of this import of the object, or null to leave it.
using Replacement = void* (*)(const LoadedObject& object, std::string_view name);

// The caller must hold the loader's lock, as a constructor does: another thread might else be relocating the object.
// False if an import could not be written.
bool rebindImports(const LoadedObject& object, Replacement replacement);

// The address that the loader would give for a function that the object itself exports, or null.
void* definitionIn(const LoadedObject& object, std::string_view name);
void forEachDefinition(const LoadedObject& object, void (*visit)(const LoadedObject&, std::string_view name, void*));

// Makes all that is bound to the library's function lead to `function`, except in `exempt`. It changes the library's
// symbol table too, so the same holds for lazy imports, later objects and dlsym. Needs the loader's lock. False if
// something could not be written, and true if the library has no such function.
bool redirectFunction(const LoadedObject& library, std::string_view name, void* function, const LoadedObject& exempt);

}  // namespace hushring::guard
