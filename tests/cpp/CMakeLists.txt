find_package(GTest REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "/tests/cpp/steady/")
if(ISOBIT_SANITIZE)
  # These measure errors over millions of inputs, which the plain build does as well and far sooner.
  list(FILTER sources EXCLUDE REGEX "/math_(accuracy|coarse|sweep)_test")
endif()
add_executable(isobit_tests ${sources})
target_link_libraries(isobit_tests PRIVATE isobit GTest::gtest_main)
add_test(NAME isobit_tests COMMAND isobit_tests)
target_compile_definitions(isobit_tests PRIVATE ISOBIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
isobit_precompile_headers(isobit_tests <gtest/gtest.h>)

# A program of its own, because it replaces operator new. So does a sanitizer.
if(NOT ISOBIT_SANITIZE)
  add_executable(isobit_steady_tests steady/allocations.cpp steady/host_steps_test.cpp steady/steady_test.cpp)
  target_link_libraries(isobit_steady_tests PRIVATE isobit GTest::gtest_main)
  add_test(NAME isobit_steady_tests COMMAND isobit_steady_tests)
endif()
