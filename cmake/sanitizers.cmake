# ISOBIT_SANITIZE is a list for -fsanitize, such as "address,undefined" or "thread". Any finding ends the program.
# ISOBIT_FUZZ adds libFuzzer's coverage, and the programs of tests/fuzz.
if(ISOBIT_SANITIZE)
  # Warnings are for the plain build to give.
  add_compile_options(-fsanitize=${ISOBIT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -w)
  add_compile_definitions(_GLIBCXX_ASSERTIONS ISOBIT_SANITIZED)
  add_link_options(-fsanitize=${ISOBIT_SANITIZE})
endif()

if(ISOBIT_FUZZ)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "ISOBIT_FUZZ needs libFuzzer. Set CXX to clang++ 16 or later.")
  endif()
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()

# Instrumented builds are run once, so the time to compile matters most, and most of it goes to these headers.
function(isobit_precompile_headers target)
  if(NOT ISOBIT_SANITIZE)
    return()
  endif()
  target_precompile_headers(${target} PRIVATE <algorithm> <array> <cmath> <deque> <filesystem> <functional> <map>
                            <memory> <mutex> <numeric> <optional> <random> <set> <span> <string> <thread>
                            <unordered_map> <variant> <vector> <fmt/core.h> ${ARGN})
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_property(has_own_options SOURCE "${source}" PROPERTY COMPILE_OPTIONS SET)
    if(has_own_options)
      set_property(SOURCE "${source}" PROPERTY SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()
