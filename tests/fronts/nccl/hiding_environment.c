// An NCCL environment plugin that answers from the environment as it was when NCCL started.
#include <stdlib.h>
#include <string.h>

extern char** environ;

static char** snapshot;

static int init(void) {
  size_t count = 0;
  while (environ[count]) ++count;
  snapshot = (char**)calloc(count + 1, sizeof *snapshot);
  for (size_t i = 0; snapshot && i < count; ++i) snapshot[i] = environ[i];
  return !snapshot;
}

static int finalize(void) { return 0; }

static const char* get(const char* name) {
  const size_t length = strlen(name);
  for (char** entry = snapshot; *entry; ++entry) {
    if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=') return *entry + length + 1;
  }
  return NULL;
}

__attribute__((visibility("default"))) const struct {
  const char* name;
  int (*init)(void);
  int (*finalize)(void);
  const char* (*get)(const char*);
} ncclEnvPlugin_v1 = {"hiding", init, finalize, get};
