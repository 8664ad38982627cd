"""A model's smooths and Gaussian processes, each as one function of its variables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from torchbayes.analysis.fitted_rows import counted_rows
from torchbayes.formula.bases import BASES, read_basis
from torchbayes.formula.bases.inputs import Copies
from torchbayes.formula.design import Predictor
from torchbayes.formula.functions import FUNCTIONS, columns_in
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.specials import encode_special
from torchbayes.formula.syntax import Call
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values
from torchbayes.terms import LinearTerm


@dataclass(frozen=True, eq=False)
class Smooth:
    """One `s()`, `t2()` or `gp()`, or its copy for one level of `by`."""

    program: Program
    call: Call
    copy: int
    predictor: Predictor
    terms: tuple[LinearTerm, ...]  # Whose sum it is.

    @property
    def columns(self) -> list[str]:
        """Those that its variables read."""
        names = (name for node in read_basis(self.call).inputs.variables for name in columns_in(node))
        return [name for name in dict.fromkeys(names) if name in self.program.encoder.data]

    def fitted_rows(self) -> tuple[pd.DataFrame, Floats]:
        """Those to which it adds something, and how often each counts."""
        data, weights = counted_rows(self.program.encoder)
        is_own = self.multiplier(data) != 0
        return data[is_own], weights[is_own]

    def multiplier(self, rows: pd.DataFrame) -> Floats:
        """(row,): the number in `by`, or whether the row has its level."""
        return _copies(self.program, self.call, rows)[self.copy].multiplier

    def basis(self, rows: pd.DataFrame) -> Floats:
        """(row, weight)"""
        own = replace(self.predictor, specials=tuple(encode_special(self.call, _scope(self.program, rows))))
        return np.hstack([term.columns(own) for term in self.terms])

    def weights(self, values: Values) -> Floats:
        """(..., weight). What it adds to the linear predictor is `weights @ basis.T`."""
        return np.concatenate([term.weights(values).numpy() for term in self.terms], axis=-1)


def smooths_of(program: Program) -> dict[str, Smooth]:
    """By the name that their parameters have, such as "s(x)", "s(x):sexF" or "sigma_gp(x)"."""
    return {name: smooth for part in program.parts for name, smooth in _named_smooths(part)}


def _named_smooths(program: Program) -> Iterator[tuple[str, Smooth]]:
    formulas = {each.parameter: each for each in program.encoder.formula.own_predictors}
    for rows, predictor in zip(program.design.predictors, program.sites.predictors, strict=True):
        if rows.is_latent or rows.owner != program.design.response.label:
            continue
        prefix = f"{rows.label}_" * (rows.label != "mu")
        by_label = {getattr(term, "label", None): term for term in predictor.linear_terms}
        # A smooth's penalised parts add their numbers to its label.
        owners = {
            each.label: each.label.rpartition("_")[0] if each.function == "penalised" else each.label
            for each in rows.specials
        }
        # The response's own formula serves every category that has none of its own.
        for call in (call for call in formulas.get(rows.parameter, formulas["mu"]).specials if call.function in BASES):
            for number, copy in enumerate(_copies(program, call, program.encoder.data.iloc[:1])):
                terms = tuple(by_label[label] for label, owner in owners.items() if owner == copy.label)
                yield prefix + copy.label, Smooth(program, call, number, rows, terms)


def _scope(program: Program, rows: pd.DataFrame) -> Interpreter:
    return Interpreter(rows, FUNCTIONS, program.encoder.learned.terms)


def _copies(program: Program, call: Call, rows: pd.DataFrame) -> Copies:
    return read_basis(call).inputs.copies(_scope(program, rows), has_reference=call.function != "gp")
