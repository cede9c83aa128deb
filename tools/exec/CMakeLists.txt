add_library(isobit_cli11 INTERFACE)
isobit_use_headers(cli11 CLI/CLI.hpp CLIUtils/CLI11 v2.5.0 include isobit_cli11)

add_executable(isobit-exec bench.cpp flags.cpp inputs.cpp main.cpp model.cpp remarks.cpp report.cpp syntax.cpp)
target_link_libraries(isobit-exec PRIVATE isobit isobit_cli11)
target_link_options(isobit-exec PRIVATE LINKER:--gc-sections)
set_target_properties(isobit-exec PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
install(TARGETS isobit-exec COMPONENT native)
