"""The numbers of a Pyro model's trace that a fit holds, and their names."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbayes.model.trace_sites import MISSING_SUFFIX, Latent, adds_to_density, is_derived, sample_sites
from torchbayes.numerics.arrays import Floats


class ReportedSites:
    """The latent variables, and then the deterministic and reparameterised sites.

    Those that depend on a discrete variable have no single value, and are left out. So are the observed elements of a
    site with an `obs_mask`.
    """

    def __init__(self, latents: Sequence[Latent], trace: Any, enumerated: Any) -> None:
        """Two traces at the same point. In the second, the discrete variables have all their values."""
        derived = [
            site
            for site in filter(is_derived, sample_sites(trace))
            if site["value"].shape == enumerated.nodes[site["name"]]["value"].shape
        ]
        self.reparameterised = [site["name"] for site in derived if adds_to_density(site)]
        names = [*(latent.name for latent in latents), *(site["name"] for site in derived)]
        self._examples = {name: trace.nodes[name]["value"].detach().double() for name in names}
        self._places: dict[str, Tensor] = {}  # Within the flattened value, where not all of it is reported.
        for latent in latents:
            if latent.rows is not None:
                places = latent.by_row(torch.arange(latent.shape.numel()).reshape(latent.shape)).flatten()
                for name in (latent.name, latent.name.removesuffix(MISSING_SUFFIX)):
                    if name in names and self._examples[name].shape == latent.shape:
                        self._places[name] = places

    @property
    def names(self) -> tuple[str, ...]:
        """`site`, or `site[i,j]`."""
        names = []
        for name, example in self._examples.items():
            indices = list(np.ndindex(*example.shape))
            chosen = [indices[place] for place in self._places[name].tolist()] if name in self._places else indices
            names += [f"{name}[{','.join(map(str, index))}]" if index else name for index in chosen]
        return tuple(names)

    def flatten(self, trace: Any) -> Tensor:
        values = ((name, trace.nodes[name]["value"].flatten().double()) for name in self._examples)
        return torch.cat([value[self._places[name]] if name in self._places else value for name, value in values])

    def unflatten(self, parameters: Floats, names: Iterable[str]) -> dict[str, Tensor]:
        """From (draw, parameter) to these sites' values."""
        sizes = [self._places.get(name, example).numel() for name, example in self._examples.items()]
        columns, values = dict(zip(self._examples, torch.tensor(parameters).split(sizes, dim=-1), strict=True)), {}
        for name in names:
            example = self._examples[name]
            flat = columns[name].to(example.device)
            if name in self._places:
                flat = example.flatten().repeat(len(flat), 1).index_copy(1, self._places[name], flat)
            values[name] = flat.reshape(len(flat), *example.shape)
        return values
