include(../support/pytest.cmake)
foreach(topic containers keys manual package run)
  add_test(NAME cli.${topic} COMMAND ${PYTEST} ${CMAKE_CURRENT_SOURCE_DIR}/test_${topic}.py)
endforeach()
