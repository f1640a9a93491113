# All but the tables that NCCL looks up, so that unit tests can link it.
hushring_layer(plugin_core
  boundary.cc devices.cc net.cc net_context.cc process.cc
  collnet/collnet.cc collnet/inner_collnet.cc collnet/leader.cc collnet/scratch.cc collnet/size_classes.cc
  collnet/tuner.cc profiler/site.cc)
target_link_libraries(hushring_plugin_core PUBLIC hushring_coll hushring_nccl)

add_library(hushring_plugin SHARED collnet_tables.cc net_tables.cc profiler/tables.cc tuner_tables.cc)
target_link_libraries(hushring_plugin PRIVATE hushring_plugin_core)
set_target_properties(hushring_plugin PROPERTIES OUTPUT_NAME nccl-net-hushring EXPORT_NAME plugin)
hushring_export_only(hushring_plugin exports.map)
add_dependencies(hushring_plugin hushring_env) # which NCCL must find beside it
add_dependencies(hushring_plugin hushring_copy_helper)
