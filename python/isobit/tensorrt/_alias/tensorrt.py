"""With this folder on the path, `import tensorrt` gives isobit's, also in the processes that a program starts."""

import sys

import isobit.tensorrt

sys.modules[__name__] = isobit.tensorrt
