"""Orders a control-flow graph so that running the earliest waiting node reconverges threads.

The order is topological, each loop's nodes are contiguous, and a loop ends with a rendezvous
where threads wait to go round again. So no thread passes a join, leaves a loop or starts an
iteration while another can still catch up, however the text is laid out.
"""

from collections.abc import Mapping, Sequence

Graph = Mapping[int, Sequence[int]]


def postorder(graph: Graph, start: int, seen: set[int]) -> list[int]:
    """Returns the nodes reachable from `start` that are not in `seen`, and adds them to it."""
    if start in seen:
        return []
    seen.add(start)
    order, stack = [], [(start, iter(graph[start]))]
    while stack:
        node, successors = stack[-1]
        successor = next((s for s in successors if s not in seen), None)
        if successor is None:
            order.append(node)
            stack.pop()
        else:
            seen.add(successor)
            stack.append((successor, iter(graph[successor])))
    return order


def components(graph: Graph, start: int) -> list[list[int]]:
    """Returns the strongly connected components in topological order. Each ends with the node that
    is entered first."""
    nodes = postorder(graph, start, set())[::-1]
    predecessors: dict[int, list[int]] = {node: [] for node in nodes}
    for node in nodes:
        for successor in graph[node]:
            predecessors[successor].append(node)
    seen: set[int] = set()
    return [postorder(predecessors, node, seen) for node in nodes if node not in seen]


def schedule(graph: Graph, start: int) -> list[int]:
    """Orders the reachable nodes. A loop's header appears again, as its rendezvous."""
    order = []
    for component in components(graph, start):
        header = component[-1]
        if len(component) == 1 and header not in graph[header]:
            order.append(header)
        else:
            body = set(component) - {header}
            inner = {node: [s for s in graph[node] if s in body] for node in component}
            order += [*schedule(inner, header), header]
    return order
