# A project of its own, against an installed isobit:  cmake -S examples -B DIR -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
project(isobit_examples LANGUAGES C CXX)

if(NOT TARGET isobit::isobit)
  find_package(isobit 0.1 REQUIRED)
endif()

add_executable(classify_c classify.c)
target_link_libraries(classify_c PRIVATE isobit::isobit)

add_executable(classify_cpp classify.cpp)
target_link_libraries(classify_cpp PRIVATE isobit::isobit)
