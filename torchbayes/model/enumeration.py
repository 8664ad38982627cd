"""Sums a trace's discrete latent variables out of its density, by Pyro's variable elimination (Obermeyer et al. 2019).

Each such variable has all its values along a dimension of its own, left of the `depth` that the plates take.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from opt_einsum import shared_intermediates
from pyro.ops.contract import contract_to_tensor
from pyro.ops.packed import pack
from torch import Tensor

# In nats. A value this far below a row's best has no weight to speak of, and its weight does not underflow.
_FLOOR = 300.0


def is_enumerated(site: Any) -> bool:
    return "_enumerate_dim" in site["infer"]


def summed_out(trace: Any, terms: Mapping[str, Tensor], depth: int) -> Tensor:
    """The log density, from that of each site."""
    joined = {name: term for name, term in terms.items() if _enumerated_dims(term, depth)}
    total: Any = sum(term.sum(dtype=torch.float64) for name, term in terms.items() if name not in joined)
    if not joined:
        return total
    trace.symbolize_dims()
    by_plates: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
    for name, term in joined.items():
        site = trace.nodes[name]
        if is_enumerated(site) and site["mask"] is not None:
            # Where it is masked, each value has a log density of 0, and their sum would count them.
            count = site["value"].shape[0]
            term = term - math.log(count) * ~torch.as_tensor(site["mask"], device=term.device)
        plates = frozenset(trace.plate_to_symbol[frame.name] for frame in site["cond_indep_stack"] if frame.vectorized)
        by_plates.setdefault(plates, []).append(pack(term, site["infer"]["_dim_to_symbol"]))
    summed = {symbol for each in by_plates.values() for term in each for symbol in term._pyro_dims}  # type: ignore[attr-defined]
    with shared_intermediates() as cache:
        return total + contract_to_tensor(by_plates, summed - set(trace.plate_to_symbol.values()), cache=cache)


def given_the_rest(trace: Any, terms: Mapping[str, Tensor], names: Sequence[str], depth: int) -> list[Tensor]:
    """For these sites, each observation's log density given all the others, which is what leaving it out needs.

    With z the discrete variables, 1 / p(yᵢ | y₋ᵢ) = Σ p(z | y) / p(yᵢ | z). The weights p(z | y) are the gradient of
    the summed-out density by log p(yᵢ | z).
    """
    floored = {
        name: terms[name].clamp(min=terms[name].amax(dims, keepdim=True) - _FLOOR)
        for name in names
        if (dims := _enumerated_dims(terms[name], depth))
    }
    found = dict(terms)
    if floored:
        with torch.enable_grad():
            # Not `torch.func.grad`, which would import torch's compiler.
            total, pull_back = torch.func.vjp(lambda own: summed_out(trace, {**terms, **own}, depth), floored)[:2]
            (weights,) = pull_back(torch.ones_like(total))
        for name, term in floored.items():
            found[name] = -(weights[name].log() - term).logsumexp(list(range(term.dim() - depth)))
    return [found[name].reshape(found[name].shape[max(0, found[name].dim() - depth) :]) for name in names]


def held_at(trace: Any, terms: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The terms, with no density left where a discrete variable differs from these values."""
    held = dict(terms)
    for name, value in values.items():
        site = trace.nodes[name]
        is_same = site["value"] == value
        is_same = is_same.flatten(-site["fn"].event_dim).all(-1) if site["fn"].event_dim else is_same
        held[name] = torch.where(is_same, terms[name], -math.inf)
        if site["mask"] is not None:
            held[name] = held[name] + math.log(len(site["value"])) * ~torch.as_tensor(site["mask"])
    return held


def _enumerated_dims(term: Tensor, depth: int) -> list[int]:
    return [dim for dim in range(term.dim() - depth) if term.shape[dim] > 1]
