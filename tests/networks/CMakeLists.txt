# What the tests of the transports stand on. They are in host/, plugin/, api/ and nccl/.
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
