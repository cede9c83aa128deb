"""Text generation whose tokens and log-probabilities do not depend on what else runs. docs/llm.md explains it."""

from isobit.llm._description import is_saved
from isobit.llm._llm import LLM
from isobit.llm._load import load
from isobit.llm._request import Piece, Request, Result

__all__ = ["LLM", "Piece", "Request", "Result", "is_saved", "load"]
