hushring_layer(device_mode device_conditions.cc device_mode.cc escorted_gpu.cc nccl_release.cc)
target_link_libraries(hushring_device_mode PUBLIC hushring_escort hushring_nccl_environment)

add_library(hushring_plugin SHARED boundary.cc communicator.cc net.cc net_tables.cc process.cc profiler.cc)
target_link_libraries(hushring_plugin PRIVATE hushring_device_mode hushring_net hushring_nccl_environment)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(hushring_plugin PROPERTIES
  OUTPUT_NAME nccl-net-hushring EXPORT_NAME plugin LINK_DEPENDS ${exports})
# NCCL unloads a plugin after its last communicator, which would unmap the code under our threads.
target_link_options(hushring_plugin PRIVATE LINKER:--version-script=${exports},-z,nodelete,-z,relro,-z,now)
if(NOT HUSHRING_SANITIZE)
  target_link_options(hushring_plugin PRIVATE LINKER:-z,defs)
endif()
