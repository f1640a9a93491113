# What the asan and tsan presets add to the suites that need no GPU. See docs/internals/sanitizers.md.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
set(reports ${PROJECT_BINARY_DIR}/sanitizer-reports)

add_library(sanitizer_options OBJECT options.c)
target_compile_definitions(sanitizer_options PRIVATE REPORTS="${reports}")
target_link_libraries(hushring_options INTERFACE
  $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:$<TARGET_OBJECTS:sanitizer_options>>)

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter Development.Embed)
add_executable(sanitized_python python.c)
target_compile_definitions(sanitized_python PRIVATE PYTHON="${Python3_EXECUTABLE}")
# The runtimes look for what they intercept only at the start, and that includes the throwing of exceptions.
target_link_libraries(sanitized_python PRIVATE hushring_options Python3::Python -Wl,--no-as-needed stdc++)

# A test may kill a process or expect it to fail, so a report fails the run by itself.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/CTestCustom.cmake CONTENT [[
set(CTEST_CUSTOM_PRE_TEST "\"${CMAKE_CURRENT_SOURCE_DIR}/reports.sh\" clear \"${reports}\"")
set(CTEST_CUSTOM_POST_TEST "\"${CMAKE_CURRENT_SOURCE_DIR}/reports.sh\" check \"${reports}\"")
]])

add_custom_target(sanitized_programs)
add_dependencies(sanitized_programs
  sanitized_python c_api_example demo_tap escort_test hushring_cli hushring_plugin network_fixtures other_mpi)
foreach(folder unit/host unit/schedule unit/nccl fronts/plugin fronts/api fronts/cli security/guard)
  get_directory_property(targets DIRECTORY ${PROJECT_BINARY_DIR}/tests/${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(needs ${target} MANUALLY_ADDED_DEPENDENCIES)
    get_target_property(optional ${target} EXCLUDE_FROM_ALL)
    if(NOT optional AND NOT softgpu IN_LIST needs)
      add_dependencies(sanitized_programs ${target})
    endif()
  endforeach()
endforeach()
