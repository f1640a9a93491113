# The C API, used only as a program would use it.
add_library(api_test_support STATIC cases.cc job.cc)
target_link_libraries(api_test_support PUBLIC hushring_options hushring::hushring GTest::gtest_main)
target_compile_definitions(api_test_support PUBLIC HUSHRING_COMMAND="$<TARGET_FILE:hushring_cli>")
add_dependencies(api_test_support hushring_cli)

add_executable(api_tests
  collectives_test.cc costs_test.cc failures_test.cc hear_test.cc joining_test.cc messages_test.cc
  transports_test.cc usage_test.cc)
target_sources(api_tests PRIVATE averages_test.cc tags_test.cc waiting_test.cc)
target_compile_options(api_tests PRIVATE -O0) # a third of the compile time
set(fabrics
  STRICT_PLUGIN="$<TARGET_FILE:nccl-net-strict12>" BUILT_WITH_UCX=$<BOOL:${BUILT_WITH_UCX}>
  MOCK_VERBS="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libmock-verbs.so" BUILT_WITH_VERBS=$<BOOL:${BUILT_WITH_VERBS}>)
target_compile_definitions(api_tests PRIVATE ${fabrics})
target_link_libraries(api_tests PRIVATE api_test_support)
add_dependencies(api_tests network_fixtures)
gtest_discover_tests(api_tests TEST_PREFIX api. DISCOVERY_MODE PRE_TEST)

add_executable(api_device_tests device_test.cc)
target_compile_options(api_device_tests PRIVATE -O0)
target_link_libraries(api_device_tests PRIVATE api_test_support hushring_cudart)
target_compile_definitions(api_device_tests PRIVATE ${fabrics})
add_dependencies(api_device_tests network_fixtures softgpu)
foreach(suite Pairs Device Staging)
  add_test(NAME api.device.${suite}
    COMMAND ${ON_GPU} --fatal-stall -- $<TARGET_FILE:api_device_tests> --gtest_filter=*${suite}.*)
  set_tests_properties(api.device.${suite} PROPERTIES FAIL_REGULAR_EXPRESSION "Running 0 tests")
endforeach()
set_tests_properties(api.device.Staging PROPERTIES ENVIRONMENT ON_GPU=softgpu) # a mock NIC reaches no other GPU

add_executable(api_large_tests EXCLUDE_FROM_ALL large_test.cc)
target_link_libraries(api_large_tests PRIVATE api_test_support)

# The example shows that the C header is C99, and this that the other is C++14.
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/c-api example)
add_library(api_header_check OBJECT header_check.cc)
target_compile_options(api_header_check PRIVATE -pedantic-errors)
target_link_libraries(api_header_check PRIVATE hushring_options hushring::hushring)
set_target_properties(api_header_check PROPERTIES CXX_STANDARD 14)

add_pytest(api test_launchers.py test_protocol.py EACH_FUNCTION)
add_pytest(api.aggregator test_aggregator.py)
add_pytest(api.masked_wire test_masked_wire.py PROPERTIES COST 20)
add_pytest(api.ten_thousand_lies test_masked_wire.py CONFIGURATION full
  ARGS -k lying ENVIRONMENT LIES=10000 PROPERTIES TIMEOUT 3600)
