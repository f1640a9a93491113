# All but the tables that NCCL looks up, so that unit tests can link it.
hushring_layer(plugin_core
  boundary.cc devices.cc net.cc net_context.cc process.cc
  collnet/collnet.cc collnet/inner_collnet.cc collnet/leader.cc collnet/scratch.cc collnet/size_classes.cc
  collnet/tuner.cc)
target_link_libraries(hushring_plugin_core PUBLIC hushring_coll hushring_nccl)

add_library(hushring_plugin SHARED collnet_tables.cc net_tables.cc profiler.cc tuner_tables.cc)
target_link_libraries(hushring_plugin PRIVATE hushring_plugin_core)
set_target_properties(hushring_plugin PROPERTIES OUTPUT_NAME nccl-net-hushring EXPORT_NAME plugin)
hushring_export_only(hushring_plugin exports.map)

# See nccl/alias.h. ldconfig passes over a file whose name does not begin with "lib", so no other program gets this SONAME.
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
add_library(hushring_plugin_alias MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
set_target_properties(hushring_plugin_alias PROPERTIES PREFIX "" OUTPUT_NAME hushring-nccl-alias SKIP_BUILD_RPATH ON)
target_link_options(hushring_plugin_alias PRIVATE LINKER:-soname,libnccl-net.so,--no-as-needed)
target_link_libraries(hushring_plugin_alias PRIVATE hushring_plugin)
