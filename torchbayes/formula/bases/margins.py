"""The kinds of basis that `bs =` names: what each allows, and its columns and penalty on a table."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchbayes.errors import DataError, FormulaError, listing
from torchbayes.formula.bases.cubic import Cubic
from torchbayes.formula.bases.inputs import MAX_BASIS, Inputs, distinct_rows, numbers_or_factor
from torchbayes.formula.bases.thin_plate import ThinPlate, default_order, num_monomials
from torchbayes.formula.factors import Factor
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.matrix import row_products
from torchbayes.formula.syntax import Node
from torchbayes.numerics.arrays import Floats

KINDS = ("tp", "cr", "cc", "re")
_OTHERS_IN_MGCV = ("ad", "bs", "cp", "cs", "ds", "fs", "gp", "mrf", "ps", "so", "sos", "sf", "sw", "sz", "ts")


class Penalised(NamedTuple):
    columns: Floats  # (row, function)
    penalty: Floats
    nullity: int  # The dimension of the functions that the penalty leaves free.


@dataclass(frozen=True)
class SplineMargin:
    """A spline in some or all of a smooth's variables."""

    inputs: Inputs
    variables: tuple[Node, ...]
    kind: str
    size: int  # k
    order: int  # m

    def __post_init__(self) -> None:
        text = self.inputs.call.text
        if self.kind != "tp" and len(self.variables) > 1:
            raise FormulaError(f"In {text!r}, bs = {self.kind!r} takes one variable. Use bs = 'tp', or t2().")
        if self.kind != "tp" and self.order != 2:
            raise FormulaError(f"In {text!r}, m is not supported with bs = {self.kind!r}, whose penalty has order 2.")
        if 2 * self.order <= len(self.variables):
            raise FormulaError(f"In {text!r}, m must be more than half the number of variables. Raise it.")
        if not self._least_size <= self.size <= MAX_BASIS:
            raise FormulaError(f"In {text!r}, k must be from {self._least_size} to {MAX_BASIS:,}, not {self.size}.")

    @property
    def _least_size(self) -> int:
        return 4 if self.kind == "cc" else num_monomials(len(self.variables), self.order) + 1

    def width(self, scope: Interpreter) -> int:
        return self.size - (self.kind == "cc")

    def penalised(self, scope: Interpreter) -> Penalised:
        points = self.inputs.points(scope, self.variables, ", and for an effect of each, bs = 're'")
        # Smooths that differ only in `by` share this.
        key = (self.kind, self.variables, self.size, self.order)
        learned: tuple = scope.learn(("spline", *key), lambda: self._through(points))
        if self.kind != "tp":
            cubic = Cubic(*learned)
            return Penalised(cubic.columns(points), cubic.penalty, cubic.nullity)
        plate = ThinPlate(*learned)
        columns = plate.columns(points)
        sizes = scope.learn(("root mean squares", *key), lambda: np.sqrt(np.square(columns).mean(axis=0)))
        return Penalised(columns / sizes, plate.penalty / np.outer(sizes, sizes), plate.nullity)

    def _through(self, points: Floats) -> ThinPlate | Cubic:
        distinct = distinct_rows(points)[0]
        text, names = self.inputs.call.text, listing([node.text for node in self.variables])
        if len(distinct) < self.size:
            advice = f"The largest k is {len(distinct)}: write k = {len(distinct)}."
            if len(distinct) < self._least_size:
                advice = f"No k is that small, since the least is {self._least_size}. Use an ordinary predictor."
            raise DataError(
                f"{text!r} has k = {self.size}, which is more than the {len(distinct)} distinct "
                f"value{'s' * (len(distinct) > 1)} of {names}. {advice}"
            )
        if self.kind != "tp":
            return Cubic.through(distinct[:, 0], self.size, is_cyclic=self.kind == "cc")
        try:
            return ThinPlate.through(distinct, points.mean(axis=0), self.size, self.order)
        except np.linalg.LinAlgError:
            raise DataError(
                f"In {text!r}, one of {names} is constant, or follows from the others. Leave it out."
            ) from None


@dataclass(frozen=True)
class RandomMargin:
    """Independent effects of one size, for the columns of the variables' interaction."""

    variables: tuple[Node, ...]

    def width(self, scope: Interpreter) -> int:
        values = (numbers_or_factor(scope, node) for node in self.variables)
        return int(np.prod([float(len(value.levels)) for value in values if isinstance(value, Factor)]))

    def columns(self, scope: Interpreter) -> Floats:
        blocks = []
        for node in self.variables:
            value = numbers_or_factor(scope, node)
            if isinstance(value, Factor):
                blocks.append(value.codes[:, None] == np.arange(len(value.levels)))
            else:
                blocks.append(value[:, None])
        columns = row_products(blocks).astype(float)
        if scope.training and not columns.any():
            names = ":".join(node.text for node in self.variables)
            raise DataError(f"{names!r} is 0 in every row, so it can have no effect. Remove its smooth.")
        return columns


Margin = SplineMargin | RandomMargin


def read_margin(inputs: Inputs, variables: tuple[Node, ...], kind: str, size: int | None, order: int | None) -> Margin:
    """Where `size` and `order` are None, they are mgcv's defaults for `s()`."""
    if kind not in KINDS:
        fault = "is one of mgcv's bases that torchbayes lacks" if kind in _OTHERS_IN_MGCV else "is unknown"
        raise FormulaError(f"In {inputs.call.text!r}, bs = {kind!r} {fault}. The bases are {listing(KINDS)}.")
    if kind == "re":
        return RandomMargin(variables)
    order = order or default_order(len(variables))
    if size is None:
        size = num_monomials(len(variables), order) + (8, 27, 100)[min(len(variables), 3) - 1]
    return SplineMargin(inputs, variables, kind, size, order)
