"""Rules for matrices. In place of LU factors stands the matrix itself, since only a solution is asked of them."""

import math

import numpy as np

from torchbayes.engines.graph import matrices
from torchbayes.engines.graph.rules.elementwise import is_false
from torchbayes.engines.graph.rules.reductions import total
from torchbayes.engines.graph.rules.rule import NoRule, Rules
from torchbayes.engines.graph.slots import Slots


def _plus(x: Slots, product: Slots, beta: float = 1, alpha: float = 1) -> Slots:
    return x * beta + product * alpha


def _times_vector(a: Slots, x: Slots) -> Slots:
    return matrices.product(a, x[:, None])[:, 0]


def _cholesky(a: Slots, upper: bool = False, check_errors: bool = False) -> tuple[Slots, Slots]:
    factor = matrices.cholesky(a.transposed if upper else a)
    has_failed = is_false(factor.moved(np.diagonal, 0, -2, -1).fold("minimum", [-1]) > 0)
    return factor.transposed if upper else factor, has_failed


def _solve_triangular(a: Slots, b: Slots, upper: bool, left: bool = True, unitriangular: bool = False) -> Slots:
    if not left:
        return _solve_triangular(a.transposed, b.transposed, not upper, True, unitriangular).transposed
    if unitriangular:
        a = a.like(np.where(np.eye(a.shape[-1], dtype=bool), a.lift(1).array, a.array))
    return matrices.solve_triangular(a, b, upper=upper)


def _cholesky_solve(b: Slots, factor: Slots, upper: bool = False) -> Slots:
    lower = factor.transposed if upper else factor
    return matrices.solve_triangular(lower.transposed, matrices.solve_triangular(lower, b, upper=False), upper=True)


def _solve(a: Slots, b: Slots, left: bool = True) -> Slots:
    if len(b.shape) == 1 or b.shape == a.shape[:-1]:
        return matrices.solve(a, b[..., None])[..., 0]
    return matrices.solve(a, b) if left else matrices.solve(a.transposed, b.transposed).transposed


def _lu_solve(a: Slots, pivots: Slots, b: Slots, left: bool = True, adjoint: bool = False) -> Slots:
    if pivots.is_constant:  # They are then true factors.
        raise NoRule
    a = a.transposed if adjoint == left else a
    return matrices.solve(a, b) if left else matrices.solve(a, b.transposed).transposed


def _identity(a: Slots) -> Slots:
    return a.lift(np.eye(a.shape[-1]))


def _is_singular(a: Slots) -> Slots:
    return is_false(matrices.signed_log_determinant(a)[1] > -math.inf)


def _determinant(a: Slots) -> tuple[Slots, Slots, None]:
    sign, log_size = matrices.signed_log_determinant(a)
    return sign * log_size.apply("exp"), a, None


RULES: Rules = {
    "dot": lambda x, y: total(x * y),
    "mv": _times_vector,
    "mm": matrices.product,
    "bmm": matrices.product,
    "addmv": lambda x, a, b, **weights: _plus(x, _times_vector(a, b), **weights),
    "addmm": lambda x, a, b, **weights: _plus(x, matrices.product(a, b), **weights),
    "baddbmm": lambda x, a, b, **weights: _plus(x, matrices.product(a, b), **weights),
    "trace": lambda a: total(a.moved(np.diagonal)),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper),
    "_linalg_solve_ex": lambda a, b, left=True, check_errors=False: (_solve(a, b, left), a, None, _is_singular(a)),
    "linalg_lu_solve": _lu_solve,
    "linalg_inv_ex": lambda a, check_errors=False: (matrices.solve(a, _identity(a)), _is_singular(a)),
    "_linalg_slogdet": lambda a: (*matrices.signed_log_determinant(a), a, None),
    "_linalg_det": _determinant,
}
