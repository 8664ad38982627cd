"""`me()` and `mi()`: predictors whose true values are known only with an error, or not at all in some rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from torchbayes.errors import FormulaError
from torchbayes.formula.design import GroupTerm, Predictor, Special
from torchbayes.formula.functions import columns_in
from torchbayes.formula.interpreter import Interpreter, bind
from torchbayes.formula.matrix import MatrixBuilder
from torchbayes.formula.syntax import Call, Name, Node
from torchbayes.formula.terms import Terms
from torchbayes.numerics.arrays import Floats, Integers

NOISY, MEASUREMENTS = "noisy", "measurements"  # The labels of two kinds of `Special` columns.


@dataclass(frozen=True)
class Latent:
    """One variable."""

    function: str  # "me" or "mi"
    value: Node
    noise: Node | None = None  # The sd of its error.
    by: Node | None = None  # It has one true value for each level of this, and otherwise for each row.
    source: str | None = None  # Under mi(), the response that models it.
    is_sampled: bool = True  # If not, the likelihood integrates it out.

    @property
    def label(self) -> str:
        return f"{self.function}({self.value.text})"

    @property
    def columns(self) -> list[str]:
        return [name for node in (self.value, self.noise, self.by) if node is not None for name in columns_in(node)]

    @property
    def optional_columns(self) -> list[str]:
        """Those that may have missing values."""
        return self.columns if self.function == "mi" else []


def _me(_: None, x: Node, sdx: Node, gr: Node | None = None) -> Latent:
    return Latent("me", x, sdx, gr)


def _mi(_: None, x: Node) -> Latent:
    return Latent("mi", x)


_READERS: dict[str, Callable[..., Latent]] = {"me": _me, "mi": _mi}


def read_latent(node: Node) -> Latent | None:
    if not (isinstance(node, Call) and node.function in _READERS):
        return None
    latent = _READERS[node.function](None, **bind(node, _READERS[node.function]))
    if not latent.columns:
        raise FormulaError(f"{node.text!r} names no column.")
    return latent


def distinct(latents: list[Latent]) -> tuple[Latent, ...]:
    found: dict[str, Latent] = {}
    for each in latents:
        if found.setdefault(each.label, each) != each:
            raise FormulaError(f"{each.label} is written with different options. Give it the same ones everywhere.")
    return tuple(found.values())


def encode_latent(latent: Latent, scope: Interpreter, *, are_fitted: bool, is_exact: bool) -> Predictor:
    """A predictor of its own, whose group effects are the standard normal part of each unknown value.

    Its `MEASUREMENTS` are the value or a stand-in, the variance of its error, whether it was seen, and each row's
    share of one measurement. With `is_exact` a value that was seen has no error.
    """
    is_seen = scope.is_present(columns_in(latent.value))
    seen, values, noise = scope.on_rows(is_seen), np.zeros(scope.num_rows), np.zeros(scope.num_rows)
    if is_seen.any():
        values[is_seen] = seen.numbers(latent.value)
    values[~is_seen] = scope.learn(("stand-in", latent.value), lambda: float(values[is_seen].mean()))
    if latent.noise and not is_exact and (is_given := is_seen & scope.is_present(columns_in(latent.noise))).any():
        noise[is_given] = scope.on_rows(is_given).numbers(latent.noise)
        scope.require(noise >= 0, latent.noise.text, noise, "a standard error of 0 or more")
    is_unknown = ~is_seen | (noise > 0)
    index, count, shares = _units(latent, scope, is_unknown, are_fitted, is_exact)
    if latent.by is not None and not is_exact:
        firsts = np.unique(index, return_index=True, return_inverse=True)
        for node, own in ((latent.value, values), (latent.noise, noise)):
            assert node is not None
            rule = f"the same in all rows of a level of {latent.by.text!r}"
            scope.require(own == own[firsts[1]][firsts[2]], node.text, own, rule)
    levels, matrix = tuple(map(str, range(1, count + 1))), is_unknown[:, None].astype(float)
    effects = GroupTerm(latent.label, levels, ("z",), (1,), index, matrix, is_latent=True)
    columns = Special(MEASUREMENTS, MEASUREMENTS, np.column_stack([values, noise**2, is_seen, shares]), details=latent)
    nothing = np.zeros((scope.num_rows, 0)), np.zeros(scope.num_rows)
    return Predictor(
        latent.label, False, (), *nothing, (effects,) * latent.is_sampled, (columns,), is_mean=False, is_latent=True
    )


def _units(
    latent: Latent, scope: Interpreter, is_unknown: np.ndarray, are_fitted: bool, is_exact: bool
) -> tuple[Integers, int, Floats]:
    """Which true value each row has, how many the fit has, and the shares. New rows count on from those."""
    if latent.by is None or is_exact:
        count = scope.learn(("unknown", latent.value), lambda: max(1, int(is_unknown.sum())))
        index = np.where(is_unknown, np.cumsum(is_unknown) - 1 + count * (not are_fitted), 0)
        return index, count, np.ones(scope.num_rows)
    factor = scope.factor(latent.by)
    count = scope.learn(("unknown", latent.value), lambda: len(factor.levels))
    return factor.codes + count * (not are_fitted), count, 1 / np.bincount(factor.codes)[factor.codes]


def encode_noisy(terms: Terms, latents: dict[str, Predictor], builder: MatrixBuilder, num_rows: int) -> Special:
    """The terms that have such a variable. First come their columns as measured, and then without those variables.

    Its `details` name each column's variables.
    """
    labels = {node: latent.label for node in terms.variables if (latent := read_latent(node))}
    names = {node: Name(label, f"\0{label}") for node, label in labels.items()}  # No column can have such a name.
    builder.give(dict.fromkeys(names.values(), np.ones(num_rows)))
    renamed = replace(terms, terms=tuple(tuple(names.get(node, node) for node in term) for term in terms.terms))
    coefficients, matrix = builder.build(renamed)
    read = tuple(
        tuple(labels[node] for node in term if node in labels)
        for term, width in zip(terms.terms, builder.widths, strict=True)
        for _ in range(width)
    )
    measured = [np.prod([latents[label].specials[0].matrix[:, 0] for label in own], axis=0) for own in read]
    return Special(NOISY, NOISY, np.hstack([matrix * np.column_stack(measured), matrix]), coefficients, read)
