cmake_minimum_required(VERSION 3.22)
project(isobit VERSION 0.1.0 LANGUAGES CXX)

option(ISOBIT_NATIVE "Build libisobit.so, its CMake package and isobit-exec" ON)
option(ISOBIT_TESTS "Build the C++ tests" OFF)
option(ISOBIT_PYTHON "Build the Python extension" OFF)
option(ISOBIT_WERROR "Treat warnings as errors" OFF)
option(ISOBIT_FUZZ "Build the libFuzzer programs" OFF)
set(ISOBIT_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Only the CPU kernels gain from more optimisation, and they ask for it themselves.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

include(cmake/dependencies.cmake)

# The contract needs every operation rounded as written, whatever flags the user adds.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno -fno-trapping-math -Wall -Wextra
                    $<$<BOOL:${ISOBIT_WERROR}>:-Werror>)
include(cmake/sanitizers.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(isobit STATIC ${sources})
target_include_directories(isobit PUBLIC include src kernels)
target_link_libraries(isobit PUBLIC isobit_dependencies)
set_property(SOURCE src/engine/engine.cpp PROPERTY COMPILE_DEFINITIONS ISOBIT_VERSION="${PROJECT_VERSION}")
set_property(SOURCE src/base/hash.cpp PROPERTY COMPILE_OPTIONS -O3)
# A check runs the reference many times.
set_property(SOURCE src/reference/array.cpp src/reference/primitives.cpp src/reference/products.cpp src/check/noise.cpp
             PROPERTY COMPILE_OPTIONS -O3)
include(cmake/kernels.cmake)
isobit_precompile_headers(isobit)

if(ISOBIT_NATIVE)
  include(cmake/package.cmake)
  add_subdirectory(tools/exec)
endif()
if(ISOBIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
endif()
if(ISOBIT_TESTS AND ISOBIT_NATIVE)
  add_subdirectory(examples)
endif()
if(ISOBIT_PYTHON)
  add_subdirectory(python)
endif()
