add_subdirectory(${PROJECT_SOURCE_DIR}/examples/mpc example)

# As C++14, which the header promises. Thrust needs C++17, and is slow to compile, so only `-C full` builds that form.
foreach(standard 14 17)
  add_executable(mpc_party${standard} party.cu)
  target_link_libraries(mpc_party${standard} PRIVATE hushring_options hushring_cudart hushring::hushring)
  target_compile_options(mpc_party${standard} PRIVATE -Xcompiler=-O0)
  set_target_properties(mpc_party${standard} PROPERTIES CUDA_STANDARD ${standard} CUDA_ARCHITECTURES 80-virtual)
endforeach()
set_target_properties(mpc_party17 PROPERTIES EXCLUDE_FROM_ALL ON)
add_dependencies(mpc_party14 softgpu hushring_cli)

foreach(first thrust hushring)
  add_executable(mpc_${first}_first include_order.cc)
  target_link_libraries(mpc_${first}_first PRIVATE hushring_options hushring_cudart hushring::hushring)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE thrust_folders) # where CUDA 13 has it
  target_include_directories(mpc_${first}_first SYSTEM PRIVATE ${thrust_folders})
  target_compile_options(mpc_${first}_first PRIVATE -O0)
endforeach()
target_compile_definitions(mpc_hushring_first PRIVATE HUSHRING_FIRST)

add_executable(mpc_split_test split_test.cc)
target_include_directories(mpc_split_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_compile_options(mpc_split_test PRIVATE -O0)
target_link_libraries(mpc_split_test PRIVATE hushring_options GTest::gtest_main)
add_test(NAME mpc.split COMMAND mpc_split_test)

foreach(topic adapter example party_file)
  add_pytest(mpc.${topic} test_${topic}.py)
endforeach()
add_test(NAME mpc.build_thrust CONFIGURATIONS full COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} -t mpc_party17)
set_tests_properties(mpc.build_thrust PROPERTIES FIXTURES_SETUP thrust)
add_pytest(mpc.thrust test_adapter.py CONFIGURATION full ENVIRONMENT STANDARD=17 PROPERTIES FIXTURES_REQUIRED thrust)
