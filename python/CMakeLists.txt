find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS binding/module.cpp binding/dlpack.cpp binding/reference.cpp
                    binding/aten.cpp binding/check.cpp binding/llm.cpp binding/plugin.cpp binding/serving.cpp
                    binding/tensorrt.cpp)
target_link_libraries(_core PRIVATE isobit_core)
# Another copy of isobit in the same process must not share symbols with this one.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _core LIBRARY DESTINATION . COMPONENT python)
else()
  # Beside the package's sources, so that PYTHONPATH=python works without an installation.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/isobit")
endif()
