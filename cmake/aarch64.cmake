# A toolchain file for Debian's g++-aarch64-linux-gnu. The libraries that isobit uses are only headers, so the host's serve.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
