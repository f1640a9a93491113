set(VECTORS_DIR /usr/lib/python3/dist-packages/cryptography_vectors CACHE PATH "Where cryptography_vectors is")

add_library(hushring_test_support STATIC vectors.cc)
target_compile_definitions(hushring_test_support PRIVATE VECTORS_DIR="${VECTORS_DIR}")
target_link_libraries(hushring_test_support PUBLIC hushring_base)

add_library(counted_allocations OBJECT allocations.cc)
target_link_libraries(counted_allocations PUBLIC hushring_options)

add_library(host_link STATIC link.cc relay.cc)
target_compile_options(host_link PRIVATE -O0)
target_link_libraries(host_link PUBLIC hushring_plugin_core hushring_test_support GTest::gmock_main)

add_library(schedule_checker STATIC schedule_checker.cc)
target_link_libraries(schedule_checker PUBLIC hushring_schedule)

add_library(plugin_logger SHARED logger.c)
target_link_libraries(plugin_logger PRIVATE hushring_options)

add_library(step_counter MODULE step_counter.c)
target_compile_definitions(step_counter PRIVATE _GNU_SOURCE)
target_link_libraries(step_counter PRIVATE hushring_options ${CMAKE_DL_LIBS})

# For the tests of the transports: another vendor's plugin, and a preload that records what is sent.
add_library(strict_plugin_code OBJECT strict_plugin.cc)
target_link_libraries(strict_plugin_code PRIVATE hushring_options)
add_library(wiretap MODULE wiretap.c)
target_link_libraries(wiretap PRIVATE hushring_options)
add_custom_target(network_fixtures)
add_dependencies(network_fixtures wiretap)

foreach(version RANGE 8 12)
  file(CONFIGURE OUTPUT strict${version}.map CONTENT "{ global: ncclNetPlugin_v${version}; local: *; };\n")
  add_library(nccl-net-strict${version} MODULE $<TARGET_OBJECTS:strict_plugin_code>)
  target_link_libraries(nccl-net-strict${version} PRIVATE hushring_options)
  target_link_options(nccl-net-strict${version} PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/strict${version}.map)
  add_dependencies(network_fixtures nccl-net-strict${version})
endforeach()

if(BUILT_WITH_VERBS)
  add_library(mock-verbs MODULE mock_verbs.cc)
  target_include_directories(mock-verbs SYSTEM PRIVATE ${VERBS_INCLUDE_DIR})
  target_link_libraries(mock-verbs PRIVATE hushring_options ${CMAKE_DL_LIBS})
  target_link_options(mock-verbs PRIVATE LINKER:-z,nodelete)
  add_dependencies(network_fixtures mock-verbs)
endif()
