# The escort's and the takeover's decisions, with neither NCCL nor a GPU.
add_executable(escort_test launch_test.cc monitor_threads_test.cc patience_test.cc)
target_link_libraries(escort_test PRIVATE hushring_kernels GTest::gmock_main)
gtest_discover_tests(escort_test TEST_PREFIX escort.)
set_property(DIRECTORY PROPERTY LABELS escort)
