add_executable(c_api_example average.c)
target_compile_options(c_api_example PRIVATE -pedantic-errors)
target_link_libraries(c_api_example PRIVATE hushring_options hushring::hushring)
set_target_properties(c_api_example PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
