// Each function of the driver that counting.cpp does not define succeeds, and does nothing.
#include "cuda/driver.hpp"

namespace isobit::cuda {

#define ISOBIT_SUCCEED(name, ...) \
  extern "C" [[gnu::weak]] Status name(__VA_ARGS__) { return 0; }
ISOBIT_DRIVER_FUNCTIONS(ISOBIT_SUCCEED)

}  // namespace isobit::cuda
