"""Runs a function of one draw of a Pyro model on many draws."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from torchbayes.model.double_precision import converting
from torchbayes.model.pyro_state import isolated_pyro

Function = Callable[[Any], Any]


class Batching:
    """At once where `torch.vmap` can run the model, which it cannot if control flow depends on a latent variable."""

    def __init__(self, device: torch.device, run_model: Function, points: Tensor) -> None:
        self._device, self.obstacle = device, ""  # What torch says, if it cannot.
        for writes_in_place in (False, True):
            self._writes_in_place = writes_in_place
            try:
                with isolated_pyro():
                    self._at_once(run_model)(points)
            except (RuntimeError, TypeError, ValueError) as error:
                self.obstacle = str(error).split(". ")[0] or type(error).__name__
            else:
                self.obstacle = ""
                break

    def __call__(self, function: Function) -> Function:
        return in_a_loop(function) if self.obstacle else self._at_once(function)

    def _at_once(self, function: Function) -> Function:
        def with_own_tensors(one: Any) -> Any:
            with converting(self._device) as mode:
                before, mode.member = mode.member, tree_leaves(one)[0]
                try:
                    return function(one)
                finally:
                    mode.member = before

        return torch.vmap(with_own_tensors if self._writes_in_place else function, randomness="different")


def in_a_loop(function: Function) -> Function:
    def loop(batch: Any) -> Any:
        leaves, structure = tree_flatten(batch)
        results = [function(structure.unflatten(each)) for each in zip(*leaves, strict=True)]
        return tree_map(lambda *each: torch.stack(each), *results)

    return loop
