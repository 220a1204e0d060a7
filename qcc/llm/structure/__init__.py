"""Answers with a structure: reasoning, JSON that fits a schema, and calls of tools."""

from qcc.llm.structure.notations import Json, Literals, Tags
from qcc.llm.structure.syntax import Calls, Thinking

__all__ = ["Calls", "Json", "Literals", "Tags", "Thinking"]
