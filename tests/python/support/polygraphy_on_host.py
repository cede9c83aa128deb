"""The program `polygraphy`, with host memory in place of the CUDA runtime, for a machine without a GPU."""

import ctypes
import sys

from polygraphy import cuda
from polygraphy.tools import main


class Host:
    def __init__(self):
        self._blocks = {}

    def malloc(self, nbytes):
        block = ctypes.create_string_buffer(nbytes)
        self._blocks[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def free(self, ptr):
        self._blocks.pop(ptr, None)

    def memcpy(self, dst, src, nbytes, kind, stream_ptr=None):
        ctypes.memmove(dst, src, nbytes)

    def create_stream(self):
        return 1

    def stream_synchronize(self, ptr):
        pass

    destroy_stream = stream_synchronize


sys.modules["torch"] = None  # Polygraphy would spend seconds on importing it.
cuda.cuda.G_CUDA = Host()
sys.exit(main())
