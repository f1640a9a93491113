// The part of UCX's API that we use, found at run time.
#pragma once

#include <ucp/api/ucp.h>

#include <string>

namespace hushring::ucx {

#define HUSHRING_UCX_CALLS(X)       \
  X(ucp_am_data_release)            \
  X(ucp_am_recv_data_nbx)           \
  X(ucp_am_send_nbx)                \
  X(ucp_cleanup)                    \
  X(ucp_config_modify)              \
  X(ucp_config_read)                \
  X(ucp_config_release)             \
  X(ucp_ep_close_nbx)               \
  X(ucp_ep_create)                  \
  X(ucp_ep_flush_nbx)               \
  X(ucp_get_version)                \
  X(ucp_init_version)               \
  X(ucp_mem_map)                    \
  X(ucp_mem_unmap)                  \
  X(ucp_request_check_status)       \
  X(ucp_request_free)               \
  X(ucp_worker_arm)                 \
  X(ucp_worker_create)              \
  X(ucp_worker_destroy)             \
  X(ucp_worker_get_efd)             \
  X(ucp_worker_progress)            \
  X(ucp_worker_query)               \
  X(ucp_worker_release_address)     \
  X(ucp_worker_set_am_recv_handler) \
  X(ucs_status_string)

struct Library {
  static constexpr unsigned kOldestMinor = 13;

  // It is never unloaded. Throws if it is missing or too old.
  explicit Library(const std::string& file);

  // Throws unless the status is UCS_OK. `what` completes "UCX cannot".
  void check(ucs_status_t status, std::string_view what) const;

#define HUSHRING_POINTER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  HUSHRING_UCX_CALLS(HUSHRING_POINTER)
#undef HUSHRING_POINTER
  std::string version;
  unsigned minor = 0;
};

}  // namespace hushring::ucx
