// Calls back as NCCL calls a plugin. With EXPORTS_VERSION it is like libnccl.so, and without it like a library that
// has NCCL linked in and hidden.

#ifdef EXPORTS_VERSION
extern "C" int ncclGetVersion(int* version) {
  *version = 22907;
  return 0;
}
#endif

extern "C" const char* callPlugin(void (*plugin)(void*), void* argument, bool banner) {
  plugin(argument);
  return banner ? "NCCL version 2.31.12a1+cuda13.0" : "this needs NCCL version 2.7.0 or later";
}
