# How much each file is optimised. Most of the library runs once for each build of a model, and compiles sooner at -O1.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

# The contract needs every operation rounded as written, whatever flags the user adds.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno -fno-trapping-math)

# The CPU's inner loops. On instrumented code, -O3 takes minutes.
file(GLOB ISOBIT_INNER_LOOPS CONFIGURE_DEPENDS kernels/cpu/*.cpp)
if(ISOBIT_SANITIZE)
  set_property(SOURCE ${ISOBIT_INNER_LOOPS} PROPERTY COMPILE_OPTIONS $<IF:$<CONFIG:Release>,-O1,-O0> -fopenmp-simd)
else()
  set_property(SOURCE ${ISOBIT_INNER_LOOPS} PROPERTY COMPILE_OPTIONS -O3 -fopenmp-simd)
endif()

# What runs between those loops.
if(CMAKE_BUILD_TYPE STREQUAL "Release")
  set_property(SOURCE src/cpu/access.cpp src/cpu/contraction.cpp src/cpu/epilogue.cpp src/cpu/grid.cpp
                      src/cpu/float32_attention.cpp src/cpu/hopper_attention.cpp src/cpu/pixel_table.cpp
                      src/cpu/tile_program.cpp src/cpu/detection.cpp src/cpu/fft.cpp src/cpu/scan.cpp
                      src/cpu/scatter.cpp src/cpu/sort.cpp src/cpu/wide_product.cpp src/cpu/pointwise.cpp
                      src/cpu/integer_product.cpp src/cpu/reduction.cpp src/cpu/backend.cpp src/base/expr.cpp
               PROPERTY COMPILE_OPTIONS -O2 -ftree-vectorize)
endif()

# Every weight is hashed, and a check runs the reference many times.
set_property(SOURCE src/base/hash.cpp src/reference/array.cpp src/reference/primitives.cpp src/reference/products.cpp
                    src/check/noise.cpp PROPERTY COMPILE_OPTIONS -O3)
