// A site's NCCL environment plugin, with version ABI of the table. It answers from the environment as it was when NCCL
// started, where SITE_NCCL_X stands for NCCL_X, and says on standard error when it starts and ends.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern char** environ;

static char** snapshot;

static int init(uint8_t major, uint8_t minor, uint8_t patch, const char* suffix) {
  fprintf(stderr, "site v%d starts for %d.%d.%d%s\n", ABI, major, minor, patch, suffix);
  size_t count = 0;
  while (environ[count]) ++count;
  free(snapshot);
  snapshot = (char**)calloc(count + 1, sizeof *snapshot);
  for (size_t i = 0; snapshot && i < count; ++i) snapshot[i] = environ[i];
  return snapshot && !getenv("SITE_FAILS") ? 0 : 5;
}

static int finalize(void) { return fprintf(stderr, "site v%d ends\n", ABI) < 0; }

static const char* find(const char* prefix, const char* name) {
  const size_t start = strlen(prefix), end = start + strlen(name);
  for (char** entry = snapshot; *entry; ++entry) {
    const bool named = strncmp(*entry, prefix, start) == 0 && strncmp(*entry + start, name, end - start) == 0;
    if (named && (*entry)[end] == '=') return *entry + end + 1;
  }
  return NULL;
}

static const char* get(const char* name) { return find("SITE_", name) ? find("SITE_", name) : find("", name); }

// Version 2's init has a further argument, which this one ignores.
const struct {
  const char* name;
  int (*init)(uint8_t, uint8_t, uint8_t, const char*);
  int (*finalize)(void);
  const char* (*get)(const char*);
} TABLE = {"site", init, finalize, get};
