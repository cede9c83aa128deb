# Writes OUTPUT, a source file that holds the text of HEADERS under their paths relative to ROOT.
set(text "#include \"cuda/embedded_headers.hpp\"\n\nstd::span<const isobit::cuda::Header> isobit::cuda::embedded_headers() {\n")
string(APPEND text "  static constexpr Header kHeaders[] = {\n")
foreach(header IN LISTS HEADERS)
  file(READ "${header}" contents)
  file(RELATIVE_PATH name "${ROOT}" "${header}")
  string(APPEND text "{\"${name}\", R\"isobit(${contents})isobit\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "${text}  };\n  return kHeaders;\n}\n")
