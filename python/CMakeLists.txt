# The package carries bin/ and lib/ inside it, laid out as in the build tree, since a wheel can hold no links.
add_custom_target(wheel_contents)
add_dependencies(wheel_contents hushring_cli hushring_library hushring_perf hushring_plugin)
set(only_in_wheel COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS hushring_cli hushring_perf RUNTIME DESTINATION hushring/bin ${only_in_wheel})
install(TARGETS hushring_library hushring_plugin hushring_env hushring_guard hushring_guard_core
  LIBRARY DESTINATION hushring/lib NAMELINK_SKIP ${only_in_wheel})
install(TARGETS hushring_copy_helper RUNTIME DESTINATION hushring/lib ${only_in_wheel})
if(TARGET hushring_mpi_profiling)
  add_dependencies(wheel_contents hushring_mpi_profiling)
  install(TARGETS hushring_mpi_profiling LIBRARY DESTINATION hushring/lib ${only_in_wheel})
endif()

# With PYTHONPATH=build/python the package runs from the build tree.
set(package ${CMAKE_CURRENT_BINARY_DIR}/hushring)
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS hushring/*.py)
foreach(target ${sources} ${CMAKE_CURRENT_SOURCE_DIR}/hushring/torch ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
  cmake_path(GET target FILENAME name)
  file(CREATE_LINK ${target} ${package}/${name} SYMBOLIC)
endforeach()
if(TARGET bench_programs)
  add_dependencies(bench_programs hushring_library)
endif()
