add_executable(demo_allreduce allreduce.cc)
target_link_libraries(demo_allreduce PRIVATE hushring_options hushring_cudart NCCL::nccl)

add_library(demo_tap MODULE tap.cc)
target_link_libraries(demo_tap PRIVATE hushring_options ${CMAKE_DL_LIBS})

set(demo ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/demo.py ${PROJECT_BINARY_DIR})
add_custom_target(demo COMMAND ${demo} USES_TERMINAL VERBATIM)
add_dependencies(demo demo_allreduce demo_tap hushring_cli hushring_plugin softgpu)
add_test(NAME demo COMMAND ${demo})
