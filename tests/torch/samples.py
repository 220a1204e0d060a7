"""Runs PyTorch's own OpInfo samples through the importer. As a program it runs all of them:

python -m tests.torch.samples [--compiled] [--most N] [NAME ...]
"""

import argparse
import logging
import warnings
from collections import Counter

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import qcc
from qcc.frontend import eager
from qcc.frontend.aten import subgraph
from qcc.frontend.aten.importer import fake_of

DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool
OPERATORS = {op.full_name: op for op in op_db}
UNDEFINED = "empty", "new_empty", "resize"
"""Their values are whatever was in memory."""
TIES = {"sort", "argsort", "topk"}
"""Unless they are stable, the order of equal elements is free. Samples of floats have none."""


def as_function(op, sample):
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        first, rest, named = pytree.tree_unflatten(list(given.values()), tree)
        return tuple(pytree.tree_leaves(op.op(first, *rest, **named)))

    return function, [leaves[n] for n in places]


def evaluated(function, tensors):
    """Imports the function with its inputs as constants, and computes that graph in NumPy. Returns
    None if qcc refuses it."""
    tensors = [tensor.clone() for tensor in tensors]
    try:
        module = make_fx(torch.func.functionalize(function), tracing_mode="fake")(*tensors)
    except Exception:
        return None
    module.graph.eliminate_dead_code()
    nodes, outputs = list(module.graph.nodes), module.graph.output_node().args[0]
    is_plain = all(
        isinstance(n, torch.fx.Node) and isinstance(fake_of(n), torch.Tensor) for n in outputs
    )
    if not is_plain or subgraph.refusals(nodes, [], False):
        return None
    for position, node in enumerate(nodes):
        node.meta[subgraph.POSITION] = position
    for node in module.graph.find_nodes(op="get_attr"):
        with module.graph.inserting_before(
            next(n for n in module.graph.nodes if n.op != "placeholder")
        ):
            node.replace_all_uses_with(
                module.graph.placeholder(f"{node.name}_"), propagate_meta=True
            )
        tensors.append(getattr(module, node.target))
    try:
        graph, interface = subgraph.translate(module.graph, [], dict(enumerate(tensors)), {}, False)
    except qcc.Error as error:
        if "qcc has no" in str(error):  # an input that is a result too
            return None
        raise
    if graph.binders:  # sizes from data need the whole evaluator
        arrays = pytree.tree_leaves(qcc.evaluate(graph))
    else:
        arrays = (eager.compute(node) for node in graph.results)
    return [_tensor(*pair) for pair in zip(arrays, interface.results, strict=True)]


def _tensor(array, result):
    stored = torch.frombuffer(bytearray(array.tobytes() + bytes(8)), dtype=torch.uint8)
    tensor = stored[: array.nbytes].view(result.dtype).view(array.shape)
    return tensor.movedim(tuple(range(array.ndim)), result.order) if result.order else tensor


def compiled(function, tensors):
    torch.compiler.reset()
    qcc.torch.fallbacks(clear=True)
    results = torch.compile(function, backend="qcc")(*tensors)
    return None if qcc.torch.fallbacks() else results


def compiled_if_lowered(function, tensors):
    return evaluated(function, tensors) and compiled(function, tensors)


def differences(actual, expected, function, tensors):
    """Results must be within PyTorch's own tolerance of its. Where floats are not, as when a sum
    cancels, they must be about as near as PyTorch's to what it computes in float64."""
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError as error:
            wide = [t.double() if t.is_floating_point() else t.clone() for t in tensors]
            if not _is_as_near(ours, theirs, function(*wide)[number]):
                yield str(error)


def _is_as_near(ours, theirs, truth):
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not ours.is_floating_point():
        return False
    finite, unit = ours.isfinite() & theirs.isfinite(), torch.finfo(ours.dtype).eps
    if not torch.equal(ours[~finite].nan_to_num(), theirs[~finite].nan_to_num()):
        return False
    mine, peer, size = (x[finite].abs().max() for x in (ours - truth, theirs - truth, truth))
    return mine <= 2 * peer + 4 * unit * size


def check(name, dtype, run, most=None, skipped=0):
    """Returns how many samples were right and how many were left to PyTorch, and what was wrong."""
    op, counts, wrong = OPERATORS[name], Counter(), []
    if (
        dtype not in op.supported_dtypes("cpu")
        or name.startswith(UNDEFINED)
        or (name in TIES and dtype != torch.float32)
    ):
        return counts, wrong
    samples = list(op.sample_inputs("cpu", dtype))
    samples = samples[skipped % max(len(samples), 1) :]
    for number, sample in list(enumerate(samples))[:: -(-len(samples) // most) or 1 if most else 1]:
        function, tensors = as_function(op, sample)
        try:
            expected = function(*(tensor.clone() for tensor in tensors))
        except Exception:
            continue
        if (actual := run(function, tensors)) is None:
            counts["left"] += 1
            if counts["left"] > 8 and not counts["right"]:
                break
            continue
        found = list(differences(actual, expected, function, tensors))
        wrong += [f"{name}, {dtype}, sample {number}: {text}" for text in found]
        counts["right"] += not found
    return counts, wrong


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--most", type=int)
    options, total, claimed = parser.parse_args(), Counter(), set()
    warnings.simplefilter("ignore")
    logging.disable()
    for name in options.names:
        for dtype in DTYPES:
            try:
                counts, wrong = check(
                    name,
                    dtype,
                    compiled_if_lowered if options.compiled else evaluated,
                    options.most,
                )
            except Exception as error:
                counts, wrong = Counter(), [f"{name}, {dtype}: {error!r}"]
            total += counts + Counter(wrong=len(wrong))
            claimed |= {name} if counts["right"] else set()
            for text in wrong[:1]:
                print(" ".join(text.split())[:330], flush=True)
    print(
        dict(total),
        f"in {len(claimed)} of {len(options.names)} operators. Left:",
        *(n for n in options.names if n not in claimed),
    )


if __name__ == "__main__":
    main()
