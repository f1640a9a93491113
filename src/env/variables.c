#include "env/variables.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char kNvlink[] = "NVLink between nodes would carry plaintext; HUSHRING_NVLINK=trusted allows that";
static const char kOneSided[] = "NCCL's one-sided back ends (GIN, RMA) ignore NCCL_NET and send plaintext";

static const struct FixedVariable kVariables[] = {
    // NCCL_NET is not set from init, even for later communicators: a split that shares resources would compare its
    // network's name with its parent's, which is null.
    {"NCCL_NET", "hushring", false, "with any other network, or a free choice, NCCL may send plaintext"},
    // The short name, as NCCL takes no path before 2.21.
    {"NCCL_NET_PLUGIN", "hushring", false, "NCCL must load libnccl-net-hushring.so"},
    {"NCCL_NET_PLUGIN_REF_COUNT", "1", false,
     "NCCL 2.28 and 2.29 otherwise forget the plugin when their last communicator closes"},
    {"NCCL_MNNVL_ENABLE", "0", true, kNvlink},
    {"NCCL_MNNVL", "0", true, kNvlink},  // its name in 2.20
    {"NCCL_IB_DISABLE", "1", true, kOneSided},
    {"NCCL_GIN_PLUGIN", "none", true, kOneSided},
    {"NCCL_RMA_PLUGIN", "none", true, kOneSided},
    {"NCCL_GIN_ENABLE", "0", true, kOneSided},
    {"NCCL_RMA_DISABLE", "1", true, kOneSided},
    {"NCCL_GDRCOPY_ENABLE", "0", false, "with it NCCL 2.32 starts a one-sided back end on plain sockets"},
    // By these a rank picks a schedule or a protocol. NCCL never checks that the ranks agree on them.
    {"NCCL_ALLGATHERV_ENABLE", "0", true,
     "broadcasts would launch without the device engine's worker, and all ranks must schedule them alike"},
    {"NCCL_PXN_DISABLE", "1", true,
     "a GPU that relays another's sends runs no worker for them, and all ranks must route them alike"},
    {"NCCL_LL128_C2C", "0", true, "on Grace, NCCL would use LL128 in host memory, where it can corrupt data"},
    {NULL},
};

const struct FixedVariable* nextFixedVariable(const struct FixedVariable* previous) {
  const struct FixedVariable* next = previous ? previous + 1 : kVariables;
  while (next->reason == kNvlink && settingIs("HUSHRING_NVLINK", "trusted")) ++next;
  return next->name ? next : NULL;
}

bool settingIs(const char* name, const char* keyword) {
  static const char kSpaces[] = " \t\r\n\v\f";
  const char* value = getenv(name);
  if (!value) return false;
  value += strspn(value, kSpaces);
  if (strncasecmp(value, keyword, strlen(keyword)) != 0) return false;
  value += strlen(keyword);
  return value[strspn(value, kSpaces)] == '\0';
}

struct Text {
  const char *begin, *end;
};

// Takes the next field off the text. Like NCCL, it skips empty fields and trims nothing. It is empty at the end.
static struct Text takeField(struct Text* text, char separator) {
  while (text->begin < text->end && *text->begin == separator) ++text->begin;
  const char* const begin = text->begin;
  while (text->begin < text->end && *text->begin != separator) ++text->begin;
  return (struct Text){begin, text->begin};
}

static struct Text textOf(const char* string) { return (struct Text){string, string + strlen(string)}; }

static bool spells(struct Text text, const char* word) {
  return (size_t)(text.end - text.begin) == strlen(word) && strncasecmp(text.begin, word, strlen(word)) == 0;
}

bool namesOurPlugin(const char* plugins) {
  for (struct Text rest = textOf(plugins ? plugins : ""); rest.begin < rest.end;) {
    struct Text entry = takeField(&rest, ',');
    if (spells(entry, "hushring")) return true;
    const char* const slash = memrchr(entry.begin, '/', entry.end - entry.begin);
    if (slash) entry.begin = slash + 1;
    if (spells(entry, "libnccl-net-hushring.so")) return true;
  }
  return false;
}

// One entry of NCCL_PROTO: [FUNCTION:][^]PROTOCOL,...
struct ProtocolList {
  struct Text list;
  bool excludes, namesLl128;
};

static struct ProtocolList takeProtocolList(struct Text* protocols) {
  struct Text entry = takeField(protocols, ';');
  const struct Text first = takeField(&entry, ':'), second = takeField(&entry, ':');  // NCCL ignores a third
  struct ProtocolList found = {.list = second.begin < second.end ? second : first};
  found.excludes = found.list.begin < found.list.end && *found.list.begin == '^';
  for (struct Text rest = {found.list.begin + found.excludes, found.list.end}; rest.begin < rest.end;) {
    found.namesLl128 |= spells(takeField(&rest, ','), "LL128");
  }
  return found;
}

char* copyWithoutImpliedLl128(const char* protocols) {
  static const char kAdded[] = ",LL128";
  char* const copy = malloc(strlen(protocols) * sizeof kAdded + 1);  // a list has at least one character
  if (!copy) return NULL;
  char* end = copy;
  for (struct Text rest = textOf(protocols); rest.begin < rest.end;) {
    const struct ProtocolList each = takeProtocolList(&rest);
    if (!each.excludes || each.namesLl128) continue;
    end = mempcpy(end, protocols, each.list.end - protocols);
    end = stpcpy(end, kAdded + (spells(each.list, "^") || each.list.end[-1] == ','));
    protocols = each.list.end;
  }
  memcpy(end, protocols, strlen(protocols) + 1);
  return copy;
}

bool forcesLl128(const char* protocols) {
  for (struct Text rest = textOf(protocols); rest.begin < rest.end;) {
    const struct ProtocolList each = takeProtocolList(&rest);
    if (each.namesLl128 && !each.excludes) return true;
  }
  return false;
}
