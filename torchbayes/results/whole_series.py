"""A series ties its rows together, so it is worked through whole, a few draws at a time."""

from collections.abc import Callable, Iterable
from functools import cache
from threading import RLock

import numpy as np
import torch
from torch import Tensor

from torchbayes.formula.design import Response
from torchbayes.model.dependence import Located, filled_in, given_all_others, given_past
from torchbayes.parameters import Values
from torchbayes.results.summary import chunks
from torchbayes.terms.series import Order, Series


class WholeSeries:
    """Tensors are (draw, row). `marginals` gives each piece's distribution, as if its rows stood alone."""

    def __init__(
        self, series: Series, response: Response, values: Values, marginals: Callable[[], Iterable[Located]]
    ) -> None:
        self.series, self._values, self._lock = series, values, RLock()
        self._order = Order(response, torch.zeros((), dtype=torch.float64))
        self._past = torch.tensor(response.values if response.past is None else response.past)
        self._marginals = cache(lambda: _joined(marginals(), dim=1))
        self._conditionals, self._drawn = cache(self._find_conditionals), cache(self._draw)

    def conditional(self, rows: slice, *, given_all: bool) -> Located:
        """Given the rows before it, in which an unknown response has its expected value; or given all the others."""
        with self._lock:
            return Located(*(None if each is None else each[:, rows] for each in self._conditionals(given_all)))  # type: ignore[arg-type]

    def drawn(self, rows: slice, seed: np.random.SeedSequence, stream: int) -> Tensor:
        """As in brms, a covariance gives fresh series. Otherwise a row is drawn given the responses known before it."""
        with self._lock:
            return self._drawn(seed, stream)[:, rows]

    def _find_conditionals(self, given_all: bool) -> Located:
        def find(own: Located, values: Values) -> Located:
            y = filled_in(own, self._past, self.series, values, self._order, 0.0)
            return (given_all_others if given_all else given_past)(own, y, self.series, values, self._order)

        return self._by_draws(find)

    def _draw(self, seed: np.random.SeedSequence, stream: int) -> Tensor:
        rng, series, order = np.random.default_rng([*seed.generate_state(2), stream]), self.series, self._order
        past = torch.full_like(self._past, torch.nan) if series.is_covariance else self._past

        def draw(own: Located, values: Values) -> Located:
            noise = own.noise(rng, tuple(own.mean.shape), order.earlier(order.places) if series.is_covariance else None)
            y = filled_in(own, past, series, values, order, noise)
            if not past.isnan().all():
                y = torch.where(past.isnan(), y, given_past(own, y, series, values, order).mean + own.scale * noise)
            return Located(y, y)

        return self._by_draws(draw).mean

    def _by_draws(self, function: Callable[[Located, Values], Located]) -> Located:
        whole = self._marginals()
        parts = (
            function(
                Located(*(None if each is None else each[some] for each in whole)),  # type: ignore[arg-type]
                {block.name: self._values[block.name][some] for block in self.series.blocks},
            )
            for some in chunks(*whole.mean.shape)
        )
        return _joined(parts, dim=0)


def _joined(parts: Iterable[Located], dim: int) -> Located:
    spread = [[None if each is None else each.expand(part.mean.shape) for each in part] for part in parts]
    return Located(*(None if own[0] is None else torch.cat(own, dim) for own in zip(*spread, strict=True)))  # type: ignore[arg-type]
