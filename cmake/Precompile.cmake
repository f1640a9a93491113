# Half of a file's compile time goes to the standard library's headers, so GCC gets them precompiled. It takes whichever
# variant in common.h.gch/ fits a file's flags, and reads the header itself if none does. A compiler cache does better
# without them.
if(NOT HUSHRING_PRECOMPILE OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU OR CMAKE_CXX_COMPILER_LAUNCHER)
  set(HUSHRING_PRECOMPILE OFF)
  return()
endif()

set(common_header ${PROJECT_BINARY_DIR}/precompiled/common.h)
configure_file(${CMAKE_CURRENT_LIST_DIR}/common.h ${common_header} COPYONLY)
file(MAKE_DIRECTORY ${common_header}.gch)
add_custom_target(precompiled_headers)
set(gtest -DHUSHRING_WITH_GTEST -DGTEST_HAS_PTHREAD=1)
foreach(flags "-O2" "-O0" "-O2;${gtest}" "-O0;${gtest}")
  string(MAKE_C_IDENTIFIER "${flags}" variant)
  add_custom_command(OUTPUT ${common_header}.gch/${variant}
    COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fPIC ${flags} ${SANITIZER_FLAGS}
      -x c++-header ${common_header} -o ${common_header}.gch/${variant}
    DEPENDS ${common_header} VERBATIM)
  target_sources(precompiled_headers PRIVATE ${common_header}.gch/${variant})
endforeach()

add_dependencies(hushring_options precompiled_headers)
target_compile_options(hushring_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;SHELL:-include \"${common_header}\">")
