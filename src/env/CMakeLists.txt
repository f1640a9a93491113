# In C, since libnccl-env.so loads into every NCCL job on the machine and may need nothing but libc.
hushring_layer(variables variables.c)
set_target_properties(hushring_variables PROPERTIES C_VISIBILITY_PRESET hidden)
target_compile_definitions(hushring_variables PRIVATE _GNU_SOURCE)

add_library(hushring_env SHARED plugin.c site_plugin.c)
target_compile_definitions(hushring_env PRIVATE _GNU_SOURCE)
target_link_libraries(hushring_env PRIVATE hushring_variables ${CMAKE_DL_LIBS})
set_target_properties(hushring_env PROPERTIES OUTPUT_NAME nccl-env)
hushring_export_only(hushring_env exports.map)
add_dependencies(hushring_env hushring_guard)
