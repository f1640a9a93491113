set_property(DIRECTORY PROPERTY LABELS escort)

add_library(fake_nccl_shared MODULE fake_nccl.cc)
add_library(fake_nccl_hidden MODULE fake_nccl.cc)
target_compile_definitions(fake_nccl_shared PRIVATE EXPORTS_VERSION)
add_executable(decision_test decision_test.cc)
target_compile_definitions(decision_test PRIVATE
  FAKE_NCCL_SHARED="$<TARGET_FILE:fake_nccl_shared>" FAKE_NCCL_HIDDEN="$<TARGET_FILE:fake_nccl_hidden>")
target_link_libraries(decision_test PRIVATE hushring_nccl GTest::gmock_main)
add_dependencies(decision_test fake_nccl_shared fake_nccl_hidden softgpu)
gtest_discover_tests(decision_test TEST_PREFIX escort. PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)
set(traced ${CMAKE_COMMAND} -E env ON_GPU=softgpu ${ON_GPU} --trace -- $<TARGET_FILE:decision_test>)
add_test(NAME escort.host_makes_no_cuda_call COMMAND ${traced} --gtest_filter=*HostAsksNothing)
set_tests_properties(escort.host_makes_no_cuda_call PROPERTIES FAIL_REGULAR_EXPRESSION "thread [0-9]+: cu")

add_executable(rehearsal_test rehearsal_test.cc)
target_link_libraries(rehearsal_test PRIVATE hushring_kernels GTest::gmock_main)
add_dependencies(rehearsal_test softgpu)
add_test(NAME escort.rehearsal COMMAND ${ON_GPU} -- $<TARGET_FILE:rehearsal_test> --gtest_filter=-*Queue)
add_test(NAME escort.rehearsal_one_queue COMMAND ${ON_GPU} -- $<TARGET_FILE:rehearsal_test> --gtest_filter=*Queue)
set_tests_properties(escort.rehearsal_one_queue PROPERTIES ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=1)

# Real NCCL.
add_executable(hazards hazards/blocking.cc hazards/communicators.cc hazards/kernels.cu hazards/late_sends.cc
  hazards/main.cc hazards/overlap.cc hazards/rank.cc hazards/taps.cc hazards/threads.cc)
target_link_libraries(hazards PRIVATE hushring_options hushring_cudart NCCL::nccl)
add_dependencies(hazards softgpu hushring_plugin fake_nccl_hidden)
configure_file(hazard_tests.cmake.in hazard_tests.cmake @ONLY)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/hazard_tests.cmake)
configure_file(collnet_tests.cmake.in collnet_tests.cmake @ONLY)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/collnet_tests.cmake)

add_pytest(escort test_engine_choice.py EACH_FUNCTION)
