// A profiler for NVTX_INJECTION64_PATH that prints the start and end of every range.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

static nvtxDomainHandle_t createDomain(const char* name) { return (nvtxDomainHandle_t)strdup(name); }

static nvtxRangeId_t startRange(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* attributes) {
  static atomic_ullong last;
  const unsigned long long id = ++last;
  fprintf(stderr, "NVTX start %llu %s %s\n", id, (const char*)domain, attributes->message.ascii);
  return id;
}

static void endRange(nvtxDomainHandle_t domain, nvtxRangeId_t id) {
  fprintf(stderr, "NVTX end %llu %s\n", (unsigned long long)id, (const char*)domain);
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t exportTable) {
  const NvtxExportTableCallbacks* callbacks = exportTable(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) return 0;
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)createDomain;
  *table[NVTX_CBID_CORE2_DomainRangeStartEx] = (NvtxFunctionPointer)startRange;
  *table[NVTX_CBID_CORE2_DomainRangeEnd] = (NvtxFunctionPointer)endRange;
  return 1;
}
