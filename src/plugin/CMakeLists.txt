hushring_layer(device_mode device_conditions.cc device_mode.cc escorted_gpu.cc nccl_release.cc)
target_link_libraries(hushring_device_mode PUBLIC hushring_escort hushring_nccl_environment)

hushring_layer(broken_handle broken_handle.cc)
target_link_libraries(hushring_broken_handle PUBLIC hushring_base)

hushring_layer(devices devices.cc)
target_link_libraries(hushring_devices PUBLIC hushring_net)

hushring_layer(size_classes size_classes.cc)
target_link_libraries(hushring_size_classes PUBLIC hushring_coll)

add_library(hushring_plugin SHARED
  alias.cc boundary.cc collnet.cc collnet_tables.cc communicator.cc inner_collnet.cc
  leader.cc net.cc net_tables.cc node_engine.cc process.cc profiler.cc scratch.cc steering.cc tuner_tables.cc)
target_link_libraries(hushring_plugin PRIVATE
  hushring_broken_handle hushring_devices hushring_size_classes hushring_device_mode hushring_nccl_environment)
set_target_properties(hushring_plugin PROPERTIES OUTPUT_NAME nccl-net-hushring EXPORT_NAME plugin)
hushring_export_only(hushring_plugin exports.map)

# See alias.h. ldconfig passes over a file whose name does not begin with "lib", so no other program gets this SONAME.
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
add_library(hushring_plugin_alias MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
set_target_properties(hushring_plugin_alias PROPERTIES PREFIX "" OUTPUT_NAME hushring-nccl-alias SKIP_BUILD_RPATH ON)
target_link_options(hushring_plugin_alias PRIVATE LINKER:-soname,libnccl-net.so,--no-as-needed)
target_link_libraries(hushring_plugin_alias PRIVATE hushring_plugin)
