// The NCCL variables that load the plugin and close the ways around it. libnccl-env.so answers with them, and the
// command exports them. docs/guide/nccl.md explains them for users.
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

struct FixedVariable {
  const char *name, *value;
  // Whether NCCL first reads it after the net plugin's init, which can then still set it.
  bool readAfterInit;
  const char* reason;
};

// The one that follows `previous`, or the first after null. Null at the end. HUSHRING_NVLINK=trusted leaves some out.
const struct FixedVariable* nextFixedVariable(const struct FixedVariable* previous);

// Whether a setting has this keyword as its value, whatever its case and the spaces around it.
bool settingIs(const char* name, const char* keyword);

// Whether a value of NCCL_NET_PLUGIN, which may be null, has Hushring's plugin in its list.
bool namesOurPlugin(const char* plugins);

// An NCCL_PROTO in which LL128 is on only where it is named. NCCL turns it on for any "^" list that omits it. The
// caller frees the result, which is null if there is no memory.
char* copyWithoutImpliedLl128(const char* protocols);
// Whether an NCCL_PROTO turns LL128 on by name.
bool forcesLl128(const char* protocols);

#ifdef __cplusplus
}
#endif
