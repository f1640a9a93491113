# The CUDA language, the architectures to build for, and hushring_cudart: the headers and the static runtime.
set(architectures_chosen ${CMAKE_CUDA_ARCHITECTURES} $ENV{CUDAARCHS})
if(NOT architectures_chosen)
  set(CMAKE_CUDA_ARCHITECTURES 80) # until the compiler's version is known
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Hushring needs CUDA 12 or 13, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}")
endif()
if(NOT architectures_chosen)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 80-virtual)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()

# CMake before 3.25.2 does not know nvcc's flag for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

find_package(Threads REQUIRED)
find_package(CUDAToolkit REQUIRED)
add_library(hushring_cudart INTERFACE)
target_link_libraries(hushring_cudart INTERFACE CUDA::cudart_static)
