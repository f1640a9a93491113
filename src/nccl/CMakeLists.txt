hushring_layer(nccl
  broken_handle.cc device_conditions.cc device_mode.cc escorted_gpu.cc job_environment.cc nvlink.cc
  sockets.cc node_engine.cc
  release.cc variables.cc)
target_link_libraries(hushring_nccl PUBLIC hushring_net hushring_kernels PRIVATE hushring_variables)
