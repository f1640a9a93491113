hushring_layer(device_mode device_conditions.cc device_mode.cc escorted_gpu.cc nccl_release.cc)
target_link_libraries(hushring_device_mode PUBLIC hushring_escort hushring_nccl_environment)

add_library(hushring_plugin SHARED boundary.cc communicator.cc net.cc net_tables.cc process.cc profiler.cc)
target_link_libraries(hushring_plugin PRIVATE hushring_device_mode hushring_net hushring_nccl_environment)
set_target_properties(hushring_plugin PROPERTIES OUTPUT_NAME nccl-net-hushring EXPORT_NAME plugin)
hushring_export_only(hushring_plugin exports.map)
