add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE isobit)
add_test(NAME classify COMMAND classify "${CMAKE_CURRENT_SOURCE_DIR}/lenet5/lenet5.onnx")
set_tests_properties(classify PROPERTIES PASS_REGULAR_EXPRESSION "read as 1")
