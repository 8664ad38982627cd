"""Traces a function of one tensor to a graph that does only what depends on it, and never waits for a GPU."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

Function = Callable[[Tensor], Tensor]
aten = torch.ops.aten
_READS_ONLY_SHAPE = re.compile(r"aten\.(new_(zeros|ones|full)|(zeros|ones|full)_like)\.")


def trace(function: Function, example: Tensor) -> fx.GraphModule:
    """The function must read no value that depends on its argument. Whatever else it reads becomes a constant."""
    graph = _pruned(make_fx(lambda x: function(x), _error_on_data_dependent_ops=False)(example))
    rewrites: dict[Any, Any] = {aten.index.Tensor: _index, aten.index_put.default: _index_put}
    graph = _pruned(make_fx(torch.func.functionalize(graph), rewrites)(example))
    return _with_constants_folded(graph, example)


def _pruned(graph: fx.GraphModule) -> fx.GraphModule:
    # It reads a factorisation's status on the host, and has no result, so torch would keep it.
    for node in graph.graph.find_nodes(op="call_function", target=aten._linalg_check_errors.default):
        graph.graph.erase_node(node)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def _by_positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A GPU must report how many elements a mask selects. Its positions are found once, with the other constants."""
    groups = (each.nonzero().unbind(1) if each is not None and _has_mask([each]) else [each] for each in indices)
    return [index for group in groups for index in group]


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(each is not None and each.dtype == torch.bool for each in indices)


def _index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(tensor, _by_positions(indices)) if _has_mask(indices) else NotImplemented


def _index_put(tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """This is the gradient of indexing. To add up repeated indices a GPU would sort them, in every step."""
    if _has_mask(indices):
        return aten.index_put(tensor, _by_positions(indices), values, accumulate)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not accumulate or len(given) > 1:
        return NotImplemented
    ((dim, index),) = given
    before, size, after = tensor.shape[:dim], tensor.shape[dim], tensor.shape[dim + 1 :]
    terms = values.expand(*before, *index.shape, *after).reshape(*before, index.numel(), *after)
    return tensor.index_add(dim, index.flatten() % size, terms)


def _with_constants_folded(graph: fx.GraphModule, example: Tensor) -> fx.GraphModule:
    """Among them are the copies to the device of a model's plain numbers, which a captured graph could not make."""
    varying: set[fx.Node] = set()
    for node in graph.graph.nodes:
        follows = not varying.isdisjoint(node.all_input_nodes) and not _READS_ONLY_SHAPE.match(str(node.target))
        if follows or node.op in ("placeholder", "output"):
            varying.add(node)
    constants: dict[fx.Node, Any] = {}

    class Noting(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            result = super().run_node(node)
            if node not in varying and not varying.isdisjoint(node.users):
                constants[node] = result
            return result

    with torch.no_grad():
        Noting(graph).run(example)
    for number, (node, value) in enumerate(constants.items()):
        graph.register_buffer(name := f"constant_{number}", value.detach())
        with graph.graph.inserting_before(node):
            node.replace_all_uses_with(graph.graph.get_attr(name))
    # A new module holds only the tensors that its graph still reads.
    return fx.GraphModule(graph, _pruned(graph).graph)
