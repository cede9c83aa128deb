# A wheel holds the core once, in libisobit.so, and the extension and isobit-exec link to that. So there the library also
# exports its inner symbols. A wheel has no symbolic links: the library's version is on its symbols, not in its name.
set_target_properties(isobit PROPERTIES CXX_VISIBILITY_PRESET default VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(isobit PRIVATE -fno-semantic-interposition)
target_link_options(isobit_shared PRIVATE LINKER:-Bsymbolic-functions)

set(exports "${PROJECT_BINARY_DIR}/wheel.map")
file(CONFIGURE OUTPUT "${exports}" CONTENT [[
ISOBIT_${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} {
  global: isobit_*; _ZN6isobit*; _ZNK6isobit*; _ZNO6isobit*; _ZT?N6isobit*; _ZZN6isobit*; _ZGVZN6isobit*;
  local: *;
};
]])

target_link_libraries(isobit_core INTERFACE isobit_shared isobit_dependencies)
target_include_directories(isobit_core INTERFACE $<TARGET_PROPERTY:isobit,INTERFACE_INCLUDE_DIRECTORIES>)
