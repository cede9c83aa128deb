# libisobit.so and its CMake package. It is made of the static library's objects, and exports only the public API.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(isobit_shared SHARED $<TARGET_OBJECTS:isobit>)
add_library(isobit::isobit ALIAS isobit_shared)
if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  set(exports "${PROJECT_SOURCE_DIR}/cmake/exports.map")
  # A program's source compiles against every later release. The C++ types may gain members in a minor one, so each has
  # its own soname.
  set_target_properties(isobit_shared PROPERTIES VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()
set_target_properties(isobit_shared PROPERTIES OUTPUT_NAME isobit EXPORT_NAME isobit LINKER_LANGUAGE CXX
                      LINK_DEPENDS "${exports}")
target_link_libraries(isobit_shared PRIVATE isobit)
# The CUDA driver may call back after dlclose, when a graph that captured a run has ended.
target_link_options(isobit_shared PRIVATE "LINKER:--version-script=${exports}" LINKER:--gc-sections LINKER:-z,nodelete)
target_include_directories(isobit_shared INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# It asks nothing of a project that has only C.
target_compile_features(isobit_shared INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)

set(folder "${CMAKE_INSTALL_LIBDIR}/cmake/isobit")
write_basic_package_version_file(isobit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS isobit_shared EXPORT isobit COMPONENT native)
install(DIRECTORY include/isobit TYPE INCLUDE COMPONENT native)
install(EXPORT isobit NAMESPACE isobit:: FILE isobit-config.cmake DESTINATION "${folder}" COMPONENT native)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/isobit-config-version.cmake" DESTINATION "${folder}" COMPONENT native)
