#include "env/site_plugin.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "env/table.h"

struct Search {
  const void* nccl;
  bool metOurs;
};

static void* openUnlessOurs(struct Search* search, const char* path) {
  void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library || !dlsym(library, HUSHRING_ENV_ANSWERS)) return library;
  search->metOurs = true;
  dlclose(library);
  return NULL;
}

// The folders of the object's run path, of LD_LIBRARY_PATH and of the system.
static void* openInFolders(struct Search* search, const char* file) {
  Dl_info unused;
  void* object = NULL;  // in glibc, a link map is a handle
  Dl_serinfo size;
  if (!dladdr1(search->nccl, &unused, &object, RTLD_DL_LINKMAP) || dlinfo(object, RTLD_DI_SERINFOSIZE, &size) != 0) {
    return NULL;
  }
  Dl_serinfo* const folders = malloc(size.dls_size > sizeof size ? size.dls_size : sizeof size);
  if (!folders) return NULL;
  *folders = size;
  void* library = NULL;
  const unsigned count = dlinfo(object, RTLD_DI_SERINFO, folders) == 0 ? folders->dls_cnt : 0;
  for (const Dl_serpath* each = folders->dls_serpath; each < folders->dls_serpath + count && !library; ++each) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", each->dls_name, file) < PATH_MAX) library = openUnlessOurs(search, path);
  }
  free(folders);
  return library;
}

// The loader gives only the first entry of a name in its cache. Every format of that file holds each path as a string.
static void* openInCache(struct Search* search, const char* file) {
  const int descriptor = open("/etc/ld.so.cache", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return NULL;
  struct stat status = {0};
  char* const cache =
      fstat(descriptor, &status) == 0 ? mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
  close(descriptor);
  if (cache == MAP_FAILED) return NULL;
  void* library = NULL;
  const char* const end = cache + status.st_size;
  for (const char* at = cache; !library; ++at) {
    at = memmem(at, end - at, file, strlen(file) + 1);
    if (!at) break;
    const char* const before = memrchr(cache, '\0', at - cache);
    if (before && before[1] == '/' && at[-1] == '/') library = openUnlessOurs(search, before + 1);
  }
  munmap(cache, status.st_size);
  return library;
}

static void* openFile(struct Search* search, const char* file) {
  if (strchr(file, '/')) return openUnlessOurs(search, file);
  void* library = openInFolders(search, file);
  if (!library) library = openInCache(search, file);
  return library ? library : openUnlessOurs(search, file);  // the program may have loaded it from elsewhere
}

// Takes a name as NCCL does.
static void* openNamed(struct Search* search, const char* name) {
  if (strncasecmp(name, "STATIC_PLUGIN", strlen(name)) == 0) return openUnlessOurs(search, NULL);
  void* const library = openFile(search, name);
  char file[NAME_MAX];
  if (library || strchr(name, '/') || snprintf(file, sizeof file, "libnccl-env-%s.so", name) >= NAME_MAX) {
    return library;
  }
  return openFile(search, file);
}

void* openSitePlugin(const void* nccl) {
  const char* name = getenv("HUSHRING_ENV_PLUGIN");
  if (!name || !*name) name = getenv("NCCL_ENV_PLUGIN");
  struct Search search = {.nccl = nccl};
  if (name && *name) {
    if (strcasecmp(name, "none") == 0) return NULL;
    void* const library = openNamed(&search, name);
    if (library || !search.metOurs) return library;
  }
  return openFile(&search, "libnccl-env.so");
}
