add_library(nccl_rank_objects OBJECT operations.cc rank.cc)
target_link_libraries(nccl_rank_objects PUBLIC hushring_base hushring_cudart NCCL::nccl)
add_executable(nccl_rank)
add_library(nccl_rank_module MODULE) # for a Python program to call its main
foreach(target nccl_rank nccl_rank_module)
  target_link_libraries(${target} PRIVATE nccl_rank_objects)
  add_dependencies(${target} softgpu)
endforeach()

foreach(abi 1 2)
  add_library(nccl-env-site${abi} MODULE site_environment.c)
  target_compile_definitions(nccl-env-site${abi} PRIVATE ABI=${abi} TABLE=ncclEnvPlugin_v${abi})
  target_link_libraries(nccl-env-site${abi} PRIVATE hushring_options)
endforeach()

add_pytest(nccl.environment test_environment.py)
add_pytest(nccl test_collectives.py test_collnet.py test_hear.py test_ll128.py test_loading.py
  test_mixed_engines.py test_special_values.py test_transports.py EACH_FUNCTION)
