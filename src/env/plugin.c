// libnccl-env.so, which NCCL 2.28.7 and later load by themselves before their first socket, and then ask for every
// variable. In a job that names Hushring it starts the guard and answers for our variables. All else goes to the site's
// own environment plugin, or to the environment, into which NCCL has already put nccl.conf.
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "env/site_plugin.h"
#include "env/table.h"
#include "env/variables.h"

enum { kSuccess = 0, kSystemError = 2 };  // of ncclResult_t
enum { kGuardNccl = 1 };                  // the scope, as guard/guard.h numbers it

static const char kGuardFile[] = "libhushring-guard.so";

// Atomic, since a process may hold several copies of NCCL, each of which calls init.
static const struct EnvironmentTable* _Atomic site;
static atomic_bool answering;

bool hushring_env_answers(void) { return answering; }

static const char* askSite(const char* name) {
  const struct EnvironmentTable* const table = site;
  return table ? table->getEnv(name) : getenv(name);
}

// NCCL's threads may still read an answer when the next is asked for, so each distinct one is kept for good.
static const char* keep(char* text) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static struct Kept {
    struct Kept* next;
    char* text;
  }* all;

  if (!text) return NULL;
  pthread_mutex_lock(&mutex);
  struct Kept* kept = all;
  while (kept && strcmp(kept->text, text) != 0) kept = kept->next;
  struct Kept* const fresh = kept ? NULL : malloc(sizeof *fresh);
  if (fresh) {
    *fresh = (struct Kept){all, text};
    all = kept = fresh;
  } else {
    free(text);
  }
  pthread_mutex_unlock(&mutex);
  return kept ? kept->text : NULL;
}

// Whether this is a value that the net plugin puts into the environment once it knows its engine and its devices.
static bool isNetPluginsOwn(const char* name, const char* value) {
  if (strcmp(name, "NCCL_NET_GDR_LEVEL") == 0) return strcmp(value, "SYS") == 0;
  if (strcmp(name, "NCCL_PROFILER_PLUGIN") == 0) return strstr(value, "libnccl-net-hushring.so");
  return strcmp(name, "NCCL_OOB_NET_IFNAME") == 0 && strstr(value, "hushring-");
}

static const char* getVariable(const char* name) {
  const char* const given = askSite(name);
  if (!answering) return given;
  const char* const own = getenv(name);
  if (strcmp(name, "NCCL_NET_PLUGIN") == 0) {
    // A path or a list stays, and with no name NCCL may find the plugin as libnccl-net.so.
    if (namesOurPlugin(given)) return given;
    if (namesOurPlugin(own) || (!given && !own)) return own;
  }
  for (const struct FixedVariable* each = NULL; (each = nextFixedVariable(each));) {
    if (strcmp(name, each->name) == 0) return each->value;
  }
  if (given && strcmp(name, "NCCL_PROTO") == 0) return keep(copyWithoutImpliedLl128(given));
  return own && isNetPluginsOwn(name, own) ? own : given;
}

static bool isOurNetwork(const char* network) { return network && strcasecmp(network, "hushring") == 0; }

static bool jobNamesHushring(void) {
  return namesOurPlugin(getenv("NCCL_NET_PLUGIN")) || isOurNetwork(getenv("NCCL_NET")) ||
         namesOurPlugin(askSite("NCCL_NET_PLUGIN")) || isOurNetwork(askSite("NCCL_NET"));
}

// The guard that is loaded already, else the one beside this library.
static void* openGuard(void) {
  void* const loaded = dlopen(kGuardFile, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  if (loaded) return loaded;
  Dl_info self;
  char path[PATH_MAX + sizeof kGuardFile];
  if (!dladdr(kGuardFile, &self) || !realpath(self.dli_fname, path)) return dlopen(kGuardFile, RTLD_NOW | RTLD_GLOBAL);
  memcpy(strrchr(path, '/') + 1, kGuardFile, sizeof kGuardFile);
  return dlopen(path, RTLD_NOW | RTLD_GLOBAL);
}

// A guard that was loaded before NCCL may have missed it. See hushring_guard_loaded in guard/guard.h.
__attribute__((constructor)) static void showNcclToGuard(void) {
  void* const guard = dlopen(kGuardFile, RTLD_LAZY | RTLD_NOLOAD);
  void* const loaded = guard ? dlsym(guard, "hushring_guard_loaded") : NULL;
  if (loaded) ((void (*)(void))loaded)();
}

static int startGuard(void) {
  void* const guard = openGuard();
  void* const start = guard ? dlsym(guard, "hushring_guard_start") : NULL;
  void* const answered = start ? dlsym(guard, "hushring_guard_variables_answered") : NULL;
  if (!answered) {
    fprintf(stderr, "hushring: cannot guard NCCL's sockets: %s. Install Hushring whole\n", dlerror());
    return kSystemError;
  }
  ((void (*)(void))answered)();
  ((void (*)(int))start)(kGuardNccl);
  return kSuccess;
}

// `table` is the site's, and `result` what its init gave.
static int finishInit(const struct EnvironmentTable* table, int result) {
  if (table) site = table;
  if (result != kSuccess || !jobNamesHushring()) return result;
  answering = true;
  return settingIs("HUSHRING_GUARD", "off") ? kSuccess : startGuard();
}

static int initV1(uint8_t major, uint8_t minor, uint8_t patch, const char* suffix) {
  void* const library = openSitePlugin(__builtin_return_address(0));
  const struct EnvironmentTable* const v1 = library ? dlsym(library, "ncclEnvPlugin_v1") : NULL;
  return finishInit(v1, v1 ? v1->init.v1(major, minor, patch, suffix) : kSuccess);
}

static int initV2(uint8_t major, uint8_t minor, uint8_t patch, const char* suffix, void* logger) {
  void* const library = openSitePlugin(__builtin_return_address(0));
  const struct EnvironmentTable* const v2 = library ? dlsym(library, "ncclEnvPlugin_v2") : NULL;
  if (v2) return finishInit(v2, v2->init.v2(major, minor, patch, suffix, logger));
  const struct EnvironmentTable* const v1 = library ? dlsym(library, "ncclEnvPlugin_v1") : NULL;
  return finishInit(v1, v1 ? v1->init.v1(major, minor, patch, suffix) : kSuccess);
}

static int finalize(void) {
  const struct EnvironmentTable* const table = site;
  return table && table->finalize ? table->finalize() : kSuccess;
}

const struct EnvironmentTable ncclEnvPlugin_v1 = {"hushring", {.v1 = initV1}, finalize, getVariable};
const struct EnvironmentTable ncclEnvPlugin_v2 = {"hushring", {.v2 = initV2}, finalize, getVariable};
