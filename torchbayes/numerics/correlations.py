"""The map from unconstrained numbers to the Cholesky factor of a correlation matrix, in portable arithmetic."""

from collections.abc import Sequence

from torchbayes.numerics.ops import Value, exp, log_sigmoid, pad, sqrt, stack, tanh
from torchbayes.numerics.special import LOG_2


def correlation_factor(x: Value, dimension: int) -> tuple[Value, Value]:
    """L and the log Jacobian. With partial correlations z = tanh x, taken row by row, and z[i, i] = 1:

    L[i, j] = z[i, j] ∏ √(1 - z[i, k]²) over k < j
    """
    # log √(1 - tanh² x), in a form that keeps its digits as z nears 1 or -1.
    partials, log_sech = tanh(x), LOG_2 - x + log_sigmoid(2 * x)
    rows, log_jacobian = [pad(pad(x[..., :0], after=1, value=1.0), after=dimension - 1)], 0.0
    for i in range(1, dimension):
        own = slice(i * (i - 1) // 2, i * (i + 1) // 2)
        log_remainders = log_sech[..., own].cumsum(-1)
        entries = pad(partials[..., own], after=1, value=1.0) * pad(exp(log_remainders), before=1, value=1.0)
        rows.append(pad(entries, after=dimension - i - 1))
        log_jacobian = log_jacobian + (log_sech[..., own] + log_remainders).sum(-1)
    return stack(rows, axis=-2), log_jacobian


def reordered_factor(factor: Value, order: Sequence[int]) -> Value:
    """The Cholesky factor of the same variables in this order, by modified Gram-Schmidt on the rows of L."""
    if list(order) == sorted(order):
        return factor
    rest, columns = stack([factor[..., at, :] for at in order], axis=-2), []
    for number in range(len(order)):
        products = (rest * rest[..., :1, :]).sum(-1)
        columns.append(pad(products / sqrt(products[..., :1]), before=number))
        rest = rest[..., 1:, :] - (products[..., 1:] / products[..., :1])[..., None] * rest[..., :1, :]
    return stack(columns)
