set(VECTORS_DIR /usr/lib/python3/dist-packages/cryptography_vectors CACHE PATH "Where cryptography_vectors is")

add_library(hushring_test_support STATIC vectors.cc)
target_include_directories(hushring_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(hushring_test_support PRIVATE VECTORS_DIR="${VECTORS_DIR}")
target_link_libraries(hushring_test_support PUBLIC hushring_base)

add_library(counted_allocations OBJECT allocations.cc)
target_include_directories(counted_allocations PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(counted_allocations PUBLIC hushring_options)
