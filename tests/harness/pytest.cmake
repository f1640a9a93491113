# What every Python test is given. Bytecode is cached in the build folder, and must be written: with a prefix Python
# ignores the installed bytecode, and would compile the standard library at every start.
set(PYTHON_TEST_VARIABLES
  BUILD_DIR=${PROJECT_BINARY_DIR} CMAKE_COMMAND=${CMAKE_COMMAND} CUDART=${CUDA_cudart_LIBRARY} LIBNCCL=${NCCL_LIBRARY}
  PYTHONPATH=${PROJECT_SOURCE_DIR}/tests:${PROJECT_SOURCE_DIR}/python
  PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/tests/pycache PYTHONDONTWRITEBYTECODE=)

# add_pytest(NAME FILE... [OPTION...]) registers pytest files of the current folder as the test NAME.
#   EACH_FUNCTION         a test NAME.x for each function test_x instead, so that they run side by side
#   SOAK_TIMEOUT seconds  also NAME.soak, the long form, which `ctest -C soak` runs with SOAK=1
#   OWN_NETWORK           run in a new network namespace (own-network.sh)
#   CONFIGURATION name    only under `ctest -C name`
#   PYTHON program        another environment's interpreter
#   ARGS word...          for pytest, but not in the long form
#   ENVIRONMENT A=B...
#   PROPERTIES ...        as for set_tests_properties. A COST near its seconds makes a long test start early.
function(add_pytest name)
  cmake_parse_arguments(PARSE_ARGV 1 arg
    "EACH_FUNCTION;OWN_NETWORK" "SOAK_TIMEOUT;CONFIGURATION;PYTHON" "ARGS;ENVIRONMENT;PROPERTIES")
  list(TRANSFORM arg_UNPARSED_ARGUMENTS PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE files)
  if(NOT arg_PYTHON)
    set(arg_PYTHON ${Python3_EXECUTABLE})
  endif()
  set(pytest ${arg_PYTHON} -m pytest -q -rs -p no:cacheprovider)
  if(arg_OWN_NETWORK)
    list(PREPEND pytest ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/own-network.sh)
  endif()
  if(arg_CONFIGURATION)
    set(only CONFIGURATIONS ${arg_CONFIGURATION})
  endif()
  set(variables ${PYTHON_TEST_VARIABLES} ${arg_ENVIRONMENT})

  set(names ${name})
  set(selection_${name} ${files})
  if(arg_EACH_FUNCTION)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
    set(names)
    foreach(file IN LISTS files)
      file(STRINGS ${file} definitions REGEX "^def test_")
      foreach(definition IN LISTS definitions)
        string(REGEX REPLACE "^def test_([a-z0-9_]+).*" "\\1" function "${definition}")
        list(APPEND names ${name}.${function})
        set(selection_${name}.${function} ${file}::test_${function})
      endforeach()
    endforeach()
  endif()

  foreach(test IN LISTS names)
    add_test(NAME ${test} ${only} COMMAND ${pytest} ${selection_${test}} ${arg_ARGS})
    set_tests_properties(${test} PROPERTIES ENVIRONMENT "${variables}"
      SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped(, [0-9]+ deselected)? in " ${arg_PROPERTIES})
  endforeach()
  if(arg_SOAK_TIMEOUT)
    add_test(NAME ${name}.soak CONFIGURATIONS soak COMMAND ${pytest} -s ${files})
    set_tests_properties(${name}.soak PROPERTIES ENVIRONMENT "${variables};SOAK=1"
      LABELS soak TIMEOUT ${arg_SOAK_TIMEOUT})
  endif()
endfunction()
