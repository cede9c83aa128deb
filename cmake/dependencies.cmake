# Header-only libraries: the system's if it has them, and otherwise a pinned release.
include(FetchContent)
find_package(Threads REQUIRED)
add_library(isobit_dependencies INTERFACE)
target_link_libraries(isobit_dependencies INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

# They go to the whole library, or to the target that follows `folder`.
function(isobit_use_headers name header repository tag folder)
  set(user ${ARGN} isobit_dependencies)
  list(GET user 0 user)
  find_path(${name}_INCLUDE_DIR ${header})
  set(headers "${${name}_INCLUDE_DIR}")
  if(NOT headers)
    message(STATUS "${header} is not installed: fetching ${name} ${tag}")
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
                         SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${name})
    set(headers "${${name}_SOURCE_DIR}/${folder}")
  endif()
  target_include_directories(${user} SYSTEM INTERFACE "${headers}")
endfunction()

isobit_use_headers(fmt fmt/core.h fmtlib/fmt 9.1.0 include)
isobit_use_headers(nlohmann_json nlohmann/json.hpp nlohmann/json v3.11.3 single_include)
isobit_use_headers(protozero protozero/pbf_reader.hpp mapbox/protozero v1.7.1 include)
isobit_use_headers(utfcpp utf8.h nemtrif/utfcpp v3.2.3 source)
isobit_use_headers(xxhash xxhash.h Cyan4973/xxHash v0.8.1 .)
