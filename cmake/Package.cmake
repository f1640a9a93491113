# What `cmake --install` installs, and find_package(hushring). Every path is relative, so the prefix can move.
include(CMakePackageConfigHelpers)

set_target_properties(hushring_cli PROPERTIES EXPORT_NAME cli)
install(DIRECTORY include/hushring TYPE INCLUDE)
install(TARGETS hushring_library hushring_plugin hushring_cli hushring_perf EXPORT hushring
  LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(TARGETS hushring_env hushring_guard hushring_guard_core LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(TARGETS hushring_copy_helper RUNTIME DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(FILES LICENSE TYPE DOC)

# The folder that `hushring run` puts on LD_LIBRARY_PATH holds only links to what is found by its name.
set(plugin_folder hushring-nccl)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/package/${plugin_folder})
foreach(file libnccl-net-hushring.so libnccl-env.so libhushring-guard.so)
  file(CREATE_LINK ../${file} ${PROJECT_BINARY_DIR}/package/${plugin_folder}/${file} SYMBOLIC)
endforeach()
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/${plugin_folder} DESTINATION ${CMAKE_INSTALL_LIBDIR})
file(RELATIVE_PATH from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/${plugin_folder})
set_property(SOURCE src/nccl/job_environment.cc TARGET_DIRECTORY hushring_nccl
  APPEND PROPERTY COMPILE_DEFINITIONS HUSHRING_PLUGIN_FOLDER="${from_bin}")

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/hushring)
install(EXPORT hushring NAMESPACE hushring:: FILE hushringConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/hushringConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/hushringConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/hushring.pc.in package/hushring.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/hushring.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
