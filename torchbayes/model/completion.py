"""The terms that read other predictors, or the true values behind `me()` and `mi()`, added to the linear ones."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from torch import Tensor

from torchbayes.formula.design import Design
from torchbayes.model.sites import Sites
from torchbayes.model.true_values import Measurement, TrueValues
from torchbayes.numerics.normals import Normals
from torchbayes.parameters import Values
from torchbayes.terms import Noisy, RecordedTerm


class Completer:
    """What is needed of a design, as tensors."""

    def __init__(self, sites: Sites, design: Design, zero: Tensor) -> None:
        pairs = list(zip(sites.predictors, design.predictors, strict=True))
        self.keys = {(rows.owner, rows.role): rows.parameter for _, rows in pairs}
        self.owners = {rows.parameter: rows.owner for _, rows in pairs}
        self.completions = {
            rows.parameter: [
                found for term in own.terms if isinstance(term, RecordedTerm) and (found := term.completion(rows, zero))
            ]
            for own, rows in pairs
        }
        self.sets = {each.label: term for term in sites.terms if isinstance(term, TrueValues) for each in term.latents}
        self.measurements = {
            rows.parameter: Measurement.of(rows, zero) for _, rows in pairs if rows.parameter in self.sets
        }
        is_integrated = any(not each.is_sampled for term in self.sets.values() for each in term.latents)
        self.derivatives = {
            rows.owner: term.derivatives(rows, zero)
            for own, rows in pairs
            for term in own.terms
            if is_integrated and isinstance(term, Noisy)
        }

    def measurements_of(self, term: TrueValues) -> list[Measurement]:
        return [self.measurements[each.label] for each in term.latents]


class Completed:
    """Whole predictors at some values of the parameters. Each is found when it is first asked for."""

    def __init__(self, completer: Completer, values: Values, etas: Values) -> None:
        self.completer, self.values, self._linear = completer, values, etas
        self._found: dict[str, Tensor] = {}
        self.steps = cache(self._steps)

    def of(self, response: str) -> Mapping[str, Tensor]:
        """Under the names that this response has for them, and with the true values under their labels."""
        return _Local(self, response)

    def whole(self, key: str) -> Tensor:
        if key not in self._found:
            if term := self.completer.sets.get(key):
                self._found.update(zip((each.label for each in term.latents), self._true_values(term), strict=True))
            else:
                known = self.of(self.completer.owners[key])
                parts = (each(self.values, known) for each in self.completer.completions[key])
                self._found[key] = sum(parts, self._linear[key])
        return self._found[key]

    def covariances_with_mean(self, response: str) -> dict[str, Tensor]:
        """Where the true values are integrated out: each one's covariance with this response's mean."""
        found: dict[str, Any] = {}
        derivatives = self._derivatives(response)
        for term in dict.fromkeys(self.completer.sets[label] for label in derivatives):
            for own, covariances in zip(term.latents, self.steps(term)[-1].covariances, strict=True):
                pairs = zip(term.latents, covariances, strict=True)
                found[own.label] = sum(derivatives[x.label] * each for x, each in pairs if x.label in derivatives)
        return found

    def added_variance(self, response: str) -> Tensor | None:
        """What they add to that response's."""
        if not (derivatives := self._derivatives(response)):
            return None
        covariances = self.covariances_with_mean(response)
        return sum(each * covariances[label] for label, each in derivatives.items())  # type: ignore[return-value]

    def _derivatives(self, response: str) -> dict[str, Tensor]:
        by_variable = self.completer.derivatives.get(response)
        return by_variable(self.values) if by_variable else {}

    def _steps(self, term: TrueValues) -> list[Normals]:
        return term.given_measurements(term.prior(self.values, self.of), self.completer.measurements_of(term))

    def _true_values(self, term: TrueValues) -> list[Tensor]:
        """Their means, if they are integrated out."""
        normals = self.steps(term)[-1]
        if not term.latents[0].is_sampled:
            return list(normals.means)
        standard = [self._linear[each.label] for each in term.latents]
        return term.placed(normals, self.completer.measurements_of(term), standard)


class _Local(Mapping[str, Tensor]):
    def __init__(self, completed: Completed, response: str) -> None:
        self._completed, keys = completed, completed.completer.keys
        self._keys = {role: key for (owner, role), key in keys.items() if owner in (response, "")}

    def __getitem__(self, role: str) -> Tensor:
        return self._completed.whole(self._keys[role])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
