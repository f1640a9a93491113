# waiting_suite(NAME): the folder's tests mostly wait for time-outs, so its quick form runs the files side by side.
function(waiting_suite name)
  file(GLOB files CONFIGURE_DEPENDS test_*.py)
  set(variables CUDART=$<TARGET_FILE:CUDA::cudart> LIBNCCL=${NCCL_LIBRARY})
  add_test(NAME ${name} COMMAND sh -c "ls test_*.py | xargs -n1 -P0 \"$@\"" sh ${PYTEST}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS ${name} ENVIRONMENT "${variables}")
  foreach(file IN LISTS files)
    string(REGEX REPLACE ".*/test_(.*)\\.py" "${name}.\\1.soak" soak ${file})
    add_test(NAME ${soak} CONFIGURATIONS soak COMMAND ${PYTEST} -s ${file})
    set_tests_properties(${soak} PROPERTIES LABELS soak TIMEOUT 3600 ENVIRONMENT "SOAK=1;${variables}")
  endforeach()
endfunction()
