// The part of libibverbs that we use, found at run time. Posting and polling are inline in its header.
#pragma once

#include <infiniband/verbs.h>

#include <string>

// The header's macro would call the library by name.
#undef ibv_query_port

namespace hushring::verbs {

#define HUSHRING_VERBS_CALLS(X) \
  X(ibv_alloc_pd)               \
  X(ibv_close_device)           \
  X(ibv_create_cq)              \
  X(ibv_create_qp)              \
  X(ibv_dealloc_pd)             \
  X(ibv_dereg_mr)               \
  X(ibv_destroy_cq)             \
  X(ibv_destroy_qp)             \
  X(ibv_fork_init)              \
  X(ibv_free_device_list)       \
  X(ibv_get_device_list)        \
  X(ibv_modify_qp)              \
  X(ibv_open_device)            \
  X(ibv_query_device)           \
  X(ibv_query_gid)              \
  X(ibv_query_port)             \
  X(ibv_reg_mr_iova2)           \
  X(ibv_wc_status_str)

struct Library {
  // An empty `file` means the loader's. It is never unloaded. Throws if it is missing or too old.
  explicit Library(const std::string& file);

#define HUSHRING_POINTER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  HUSHRING_VERBS_CALLS(HUSHRING_POINTER)
#undef HUSHRING_POINTER
  // Null before rdma-core 34.
  ibv_mr* (*ibv_reg_dmabuf_mr)(ibv_pd*, uint64_t offset, size_t bytes, uint64_t address, int file,
                               int access) = nullptr;
};

}  // namespace hushring::verbs
