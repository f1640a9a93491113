// The driver that it links, but for strided copies. With FAULT=one_row they stop after their first row. With
// FAULT=reordered the first two change places, and a polling kernel gets time to see that.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* asked, CUstream stream) {
  static const auto real = reinterpret_cast<decltype(&cuMemcpy2DAsync)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "cuMemcpy2DAsync_v2"));
  static CUDA_MEMCPY2D first;
  static int calls;
  const char* const fault = std::getenv("FAULT");
  if (++calls == 1) first = *asked;
  if (fault && std::string_view(fault) == "one_row") {
    CUDA_MEMCPY2D row = *asked;
    row.Height = 1;
    return real(&row, stream);
  }
  if (calls == 1) return CUDA_SUCCESS;
  const CUresult status = real(asked, stream);
  if (calls != 2) return status;
  cuStreamSynchronize(stream);
  sleep(1);
  return real(&first, stream);
}
