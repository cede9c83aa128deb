"""`python -m isobit.tensorrt PROGRAM ARGUMENTS` runs a Python program in which `import tensorrt` gives this package."""

import runpy
import shutil
import sys
from pathlib import Path

import isobit.tensorrt

if __name__ == "__main__":
    del sys.argv[0]
    program = sys.argv and (sys.argv[0] if Path(sys.argv[0]).is_file() else shutil.which(sys.argv[0]))
    if not program:
        print("error: there is no such program; write: python -m isobit.tensorrt PROGRAM ARGUMENTS", file=sys.stderr)
        sys.exit(2)
    sys.modules["tensorrt"] = isobit.tensorrt
    sys.path[0] = str(Path(program).resolve().parent)
    runpy.run_path(program, run_name="__main__")
