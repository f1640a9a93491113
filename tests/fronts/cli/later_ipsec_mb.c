// Preloaded, it makes ipsec-mb look like a later release of the same name, which must not be given our structures.
#include <stdint.h>
#include <stdlib.h>

unsigned imb_get_version(void) { return 0x016300; }

const char* imb_get_version_str(void) { return "1.99.0"; }

void* alloc_mb_mgr(uint64_t flags) {
  (void)flags;
  abort();
}
