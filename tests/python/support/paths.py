"""The checkout's folders."""

from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[2]
DATA = ROOT / "tests" / "data"
