add_executable(nccl_rank operations.cc rank.cc)
target_link_libraries(nccl_rank PRIVATE hushring_base hushring_cudart NCCL::nccl)
add_dependencies(nccl_rank softgpu)

add_library(nccl_hiding_environment MODULE hiding_environment.c)
target_link_libraries(nccl_hiding_environment PRIVATE hushring_options)

add_pytest(nccl test_collectives.py test_collnet.py test_hear.py test_ll128.py test_loading.py
  test_mixed_engines.py test_special_values.py test_transports.py EACH_FUNCTION)
