"""`python -m isobit.tensorrt PROGRAM ARGUMENTS` runs a Python program in which `import tensorrt` gives this package."""

import os
import runpy
import shutil
import sys
from pathlib import Path

if __name__ == "__main__":
    del sys.argv[0]
    alias = str(Path(__file__).with_name("_alias"))
    sys.path.insert(1, alias)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [alias, os.environ.get("PYTHONPATH")]))
    if len(sys.argv) > 1 and sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif program := sys.argv and (sys.argv[0] if Path(sys.argv[0]).is_file() else shutil.which(sys.argv[0])):
        sys.path[0] = str(Path(program).resolve().parent)
        runpy.run_path(program, run_name="__main__")
    else:
        print("error: there is no such program; write: python -m isobit.tensorrt PROGRAM ARGUMENTS", file=sys.stderr)
        sys.exit(2)
