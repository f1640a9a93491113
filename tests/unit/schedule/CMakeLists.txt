add_executable(schedule_tests checker_test.cc costs_test.cc schedules_test.cc selection_test.cc)
target_compile_options(schedule_tests PRIVATE -O0) # a third of the compile time
target_link_libraries(schedule_tests PRIVATE schedule_checker hushring_net GTest::gmock_main)
gtest_discover_tests(schedule_tests TEST_PREFIX schedule. TEST_FILTER -Slow.* DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

# The largest layouts, for the schedules whose steps add up to the square of the ranks.
add_custom_target(test_schedules COMMAND schedule_tests --gtest_filter=Slow.* USES_TERMINAL)
