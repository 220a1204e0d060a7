"""What a graph tells of the code that Dynamo kept from it."""

from torch import fx
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import graph_break_reasons

from qcc.torch.reports import Fallback


def around(graph: fx.GraphModule) -> Fallback | None:
    """Returns the break at which a graph ends, or from which it resumes."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None:  # it is not Dynamo's
        return None
    if not reason.graph_break:
        function = InstructionTranslator.current_tx().f_code.co_name
        if not (function.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX) and graph_break_reasons):
            return None
        reason = graph_break_reasons[-1]
    frame = reason.user_stack[-1] if reason.user_stack else None
    source = frame and f"{frame.filename}:{frame.lineno}"
    return Fallback("a graph break", reason.reason.strip().partition("\n")[0], source)
