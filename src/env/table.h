// NCCL's environment plugin table, and what libnccl-env.so exports beside it.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Version 1's init has no logger, and is otherwise the same.
struct EnvironmentTable {
  const char* name;
  union {
    int (*v1)(uint8_t major, uint8_t minor, uint8_t patch, const char* suffix);
    int (*v2)(uint8_t major, uint8_t minor, uint8_t patch, const char* suffix, void* logger);
  } init;
  int (*finalize)(void);
  const char* (*getEnv)(const char* name);
};

// A function of no arguments, by which Hushring's environment plugin is told from others. It returns whether NCCL has
// started the plugin in a job that names Hushring, so that it answers for our variables.
#define HUSHRING_ENV_ANSWERS "hushring_env_answers"
