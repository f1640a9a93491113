add_library(hushring_library SHARED communicators.cc errors.cc operations.cc)
add_library(hushring::hushring ALIAS hushring_library)
target_include_directories(hushring_library PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(hushring_library PRIVATE hushring_coll)
set_target_properties(hushring_library PROPERTIES OUTPUT_NAME hushring EXPORT_NAME hushring SOVERSION 0)
hushring_export_only(hushring_library exports.map)
