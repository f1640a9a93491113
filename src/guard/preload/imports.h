// Points a loaded object's imports at other functions.
#pragma once

#include "base/loaded_object.h"

namespace hushring::guard {

// The function that should take the place of this import of the object, or null to leave it.
using Replacement = void* (*)(const LoadedObject& object, std::string_view name);

// The caller must hold the loader's lock, as a constructor does: another thread might else be relocating the object.
// False if an import could not be written.
bool rebindImports(const LoadedObject& object, Replacement replacement);

}  // namespace hushring::guard
