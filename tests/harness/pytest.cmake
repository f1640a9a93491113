# The command that runs pytest and leaves nothing in the source tree. Tests find the build through BUILD_DIR.
set(PYTEST ${CMAKE_COMMAND} -E env BUILD_DIR=${PROJECT_BINARY_DIR} CMAKE_COMMAND=${CMAKE_COMMAND}
  ${Python3_EXECUTABLE} -B -m pytest -q -rs -p no:cacheprovider)

# pytest_each(PREFIX FILE): a ctest case for each test function, so that they run side by side and a skip is counted.
function(pytest_each prefix file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(STRINGS ${file} definitions REGEX "^def test_")
  foreach(definition IN LISTS definitions)
    string(REGEX REPLACE "^def test_([a-z0-9_]+).*" "\\1" name "${definition}")
    add_test(NAME ${prefix}.${name} COMMAND ${PYTEST} ${CMAKE_CURRENT_SOURCE_DIR}/${file}::test_${name})
    set_tests_properties(${prefix}.${name} PROPERTIES LABELS ${prefix} SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in ")
  endforeach()
endfunction()
