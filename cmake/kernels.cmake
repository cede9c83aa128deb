# The CPU's inner loops, once per instruction set.
function(isobit_add_isa table name)
  add_library(isobit_${name} OBJECT ${ISOBIT_INNER_LOOPS})
  target_include_directories(isobit_${name} PRIVATE include src kernels)
  target_compile_definitions(isobit_${name} PRIVATE ISOBIT_ISA=${table} ISOBIT_PRODUCTS=${table}Products
                                                    ISOBIT_PARTS=${name} ISOBIT_ISA_NAME="${name}")
  target_compile_options(isobit_${name} PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed> ${ARGN})
  target_sources(isobit PRIVATE $<TARGET_OBJECTS:isobit_${name}>)
endfunction()

isobit_add_isa(kPortable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  isobit_add_isa(kAvx2 avx2 -mavx2 -mfma -mf16c)
  isobit_add_isa(kAvx512 avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
endif()

# The GPU's kernel templates and the maths library travel inside the library, as text for NVRTC.
file(GLOB headers CONFIGURE_DEPENDS kernels/cuda/*.cuh kernels/math/*.hpp)
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}/kernels" "-DHEADERS=${headers}" "-DOUTPUT=${embedded}"
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${headers} cmake/embed.cmake
  VERBATIM)
target_sources(isobit PRIVATE "${embedded}")
