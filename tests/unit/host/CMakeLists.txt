# Everything that needs no GPU, real or soft. The sanitizer presets run these.
find_package(OpenSSL REQUIRED)
add_executable(host_tests
  base_test.cc channel_failure_test.cc channel_test.cc crypto_test.cc handshake_test.cc hear_float_test.cc
  hear_test.cc job_key_test.cc planning_test.cc reduce_test.cc)
target_sources(host_tests PRIVATE
  channel_ending_test.cc discovery_test.cc group_test.cc inner_fabric_test.cc rails_test.cc
  stored_test.cc threads_test.cc)
target_compile_options(host_tests PRIVATE -O0) # a third of the compile time
target_link_libraries(host_tests PRIVATE host_link hushring_coll OpenSSL::Crypto nlohmann_json::nlohmann_json)
gtest_discover_tests(host_tests TEST_PREFIX host. DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
target_compile_definitions(host_tests PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_source_files_properties(inner_fabric_test.cc PROPERTIES
  COMPILE_DEFINITIONS STRICT_PLUGIN="$<TARGET_FILE:nccl-net-strict12>")
add_dependencies(host_tests nccl-net-strict12)

if(BUILT_WITH_VERBS)
  add_executable(verbs_tests verbs_test.cc)
  target_compile_options(verbs_tests PRIVATE -O0)
  target_compile_definitions(verbs_tests PRIVATE MOCK_VERBS="$<TARGET_FILE:mock-verbs>")
  target_link_libraries(verbs_tests PRIVATE host_link)
  add_dependencies(verbs_tests mock-verbs)
  gtest_discover_tests(verbs_tests TEST_PREFIX host. DISCOVERY_MODE PRE_TEST)
endif()

add_executable(heap_test heap_test.cc)
target_compile_options(heap_test PRIVATE -O0)
target_link_libraries(heap_test PRIVATE counted_allocations host_link hushring_coll)
gtest_discover_tests(heap_test TEST_PREFIX host. DISCOVERY_MODE PRE_TEST)
