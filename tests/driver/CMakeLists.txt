# It has the real driver's soname, so that isobit finds it in a process that has loaded it first.
add_library(counting_driver MODULE counting.cpp defaults.cpp)
target_include_directories(counting_driver PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_features(counting_driver PRIVATE cxx_std_20)
target_link_options(counting_driver PRIVATE LINKER:-soname,libcuda.so.1)
set_target_properties(counting_driver PROPERTIES CXX_VISIBILITY_PRESET default)
