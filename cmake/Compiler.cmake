# Language level, warnings, and where the products go.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# A newer compiler's new warnings must not keep a user from building.
set(known_clean OFF)
if(HUSHRING_TESTS AND NOT HUSHRING_SANITIZE AND "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}" MATCHES "^GNU 12")
  set(known_clean ON)
endif()
option(HUSHRING_WERROR "Treat warnings as errors" ${known_clean})

# Every target of ours links this.
add_library(hushring_options INTERFACE)
set(warnings -Wall -Wextra -Wshadow -Wformat=2 -Wno-missing-field-initializers)
if(HUSHRING_WERROR)
  list(APPEND warnings -Werror)
  target_compile_options(hushring_options INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()
list(JOIN warnings "," host_warnings)
target_compile_options(hushring_options INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:${warnings}>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${host_warnings}>")
target_include_directories(hushring_options INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(hushring_options INTERFACE HUSHRING_VERSION="${PROJECT_VERSION}")
if(HUSHRING_SANITIZE)
  set(SANITIZER_FLAGS
    -fsanitize=${HUSHRING_SANITIZE} -fno-sanitize-recover=all -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  target_compile_options(hushring_options INTERFACE "$<$<COMPILE_LANGUAGE:C,CXX>:${SANITIZER_FLAGS}>")
  target_link_options(hushring_options INTERFACE -fsanitize=${HUSHRING_SANITIZE})
endif()

# hushring_layer(NAME SOURCES...): the static library hushring_NAME, for one folder of src/.
function(hushring_layer name)
  add_library(hushring_${name} STATIC ${ARGN})
  target_link_libraries(hushring_${name} PUBLIC hushring_options)
  set_target_properties(hushring_${name} PROPERTIES
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# hushring_for_every_record(SOURCES...): code that NCCL's proxy thread runs for each record, where -O2 leaves short
# loops rolled and small calls in place.
function(hushring_for_every_record)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
endfunction()

# hushring_export_only(TARGET MAP): a shared library that exports what the version script names. It is never unloaded,
# which would unmap the code under its threads; NCCL tries that after its last communicator.
function(hushring_export_only target map)
  set(map ${CMAKE_CURRENT_SOURCE_DIR}/${map})
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${map})
  target_link_options(${target} PRIVATE LINKER:--version-script=${map},-z,nodelete,-z,relro,-z,now)
  if(NOT HUSHRING_SANITIZE)
    target_link_options(${target} PRIVATE LINKER:-z,defs)
  endif()
endfunction()
