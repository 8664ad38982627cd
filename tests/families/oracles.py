"""Each family's distribution by other means: SciPy's own, or a plain formula with the methods of one of those."""

from itertools import pairwise

import numpy as np
from scipy import integrate, interpolate, special, stats


class WithZeros:
    """0 with some probability, and otherwise from the base; under a hurdle, from its part above 0."""

    def __init__(self, base, log_odds, *, is_hurdle):
        self.base, self.share, self.is_count = base, special.expit(log_odds), hasattr(base.dist, "pmf")
        self.weight = (1 - self.share) / (base.sf(0) if is_hurdle else 1)
        self.at_zero = 1 - self.weight * base.sf(0)

    def logpdf(self, y):
        return np.where(y == 0, np.log(self.at_zero), np.log(self.weight) + log_density(self.base, y))

    def logsf(self, y):
        return np.where(y < 0, 0, np.log(self.weight) + self.base.logsf(y))

    def logcdf(self, y):
        with np.errstate(divide="ignore"):
            return np.log(-np.expm1(self.logsf(y)))

    def mean(self):
        return self.weight * self.base.mean()

    def var(self):
        return self.weight * (self.base.var() + self.base.mean() ** 2) - self.mean() ** 2


class ZeroOneInflated(WithZeros):
    def __init__(self, base, zoi, coi):
        super().__init__(base, zoi, is_hurdle=False)
        self.ones = self.share * special.expit(coi)

    def logpdf(self, y):
        return np.select([y == 0, y == 1], np.log([self.share - self.ones, self.ones]), super().logpdf(y))

    def mean(self):
        return self.ones + super().mean()

    def var(self):
        return self.ones + super().var()


class Cox:
    def __init__(self, mu, *parameters):
        *shares, first, middle, last = (np.ravel(each)[0] for each in parameters)
        knots = np.r_[[first] * 4, middle, [last] * 4]
        self.mu, self.knots = mu, (first, middle, last)
        self.spline = interpolate.BSpline(knots, 4 * np.array(shares) / (knots[4:] - knots[:-4]), 3)

    def logsf(self, y, mu=None):
        inside = np.clip(y, self.knots[0], self.knots[2])
        total = self.spline.antiderivative()(inside) + self.spline(self.knots[2]) * np.maximum(y - self.knots[2], 0)
        return -(self.mu if mu is None else mu) * total

    def logcdf(self, y):
        with np.errstate(divide="ignore"):
            return np.log(-np.expm1(self.logsf(y)))

    def logpdf(self, y):
        hazard = self.mu * self.spline(np.minimum(y, self.knots[2]))
        return np.where(y < self.knots[0], -np.inf, np.log(np.abs(hazard)) + self.logsf(y))

    def mean(self):
        ends = [0, *self.knots, np.inf]
        pieces = pairwise(ends)
        return sum(integrate.quad_vec(lambda y: np.exp(self.logsf(y)), *piece, epsrel=1e-12)[0] for piece in pieces)


class Wiener:
    """By the series of Feller (1968) for large times, and early on by many images of the start."""

    def __init__(self, drift, is_upper, separation, ndt, bias):
        self.drift, self.is_upper, self.separation, self.ndt, self.bias = drift, is_upper, separation, ndt, bias

    def density(self, y, is_upper):
        v, w = np.where(is_upper, -self.drift, self.drift), np.where(is_upper, 1 - self.bias, self.bias)
        t, a, k = y - self.ndt, self.separation, np.arange(1, 30)[:, None]
        series = (k * np.exp(-((k * np.pi / a) ** 2) * t / 2) * np.sin(k * np.pi * w)).sum(axis=0)
        places, u = w + 2 * np.arange(-20, 21)[:, None], t / a**2
        images = (places * np.exp(-places * places / (2 * u))).sum(axis=0) / np.sqrt(2 * np.pi * u**3)
        return np.exp(-v * a * w - v * v * t / 2) * np.where(u < 0.1, images, np.pi * series) / a**2

    def logpdf(self, y):
        return np.log(self.density(y, self.is_upper == 1))

    def mean(self):
        def moment(t):
            return t * (self.density(self.ndt + t, True) + self.density(self.ndt + t, False))

        return self.ndt + integrate.quad_vec(moment, 0, np.inf, epsrel=1e-12)[0]


def skew_normal(mu, se, sigma, alpha):
    standard = stats.skewnorm(alpha)
    width = np.hypot(sigma, se) / standard.std()
    return stats.skewnorm(alpha, mu - width * standard.mean(), width)


def asym_laplace(mu, _, sigma, quantile):
    return stats.laplace_asymmetric(np.sqrt(quantile / (1 - quantile)), mu, sigma / np.sqrt(quantile * (1 - quantile)))


def with_zeros(name, *, is_hurdle):
    return lambda *arguments: WithZeros(ORACLES[name](*arguments[:-1]), arguments[-1], is_hurdle=is_hurdle)


# From mu, the known number and the auxiliary parameters.
ORACLES = {
    "gaussian": lambda mu, se, sigma: stats.norm(mu, np.hypot(sigma, se)),
    "student": lambda mu, se, sigma, nu: stats.t(nu, mu, np.hypot(sigma, se)),
    "skew_normal": skew_normal,
    "exgaussian": lambda mu, _, sigma, beta: stats.exponnorm(beta / sigma, mu - beta, sigma),
    "asym_laplace": asym_laplace,
    "lognormal": lambda mu, _, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    "shifted_lognormal": lambda mu, _, sigma, ndt: stats.lognorm(sigma, ndt, np.exp(mu)),
    "gamma": lambda mu, _, shape: stats.gamma(shape, scale=mu / shape),
    "exponential": lambda mu, _: stats.expon(scale=mu),
    "weibull": lambda mu, _, shape: stats.weibull_min(shape, scale=mu / special.gamma(1 + 1 / shape)),
    "beta": lambda mu, _, phi: stats.beta(mu * phi, (1 - mu) * phi),
    "cox": lambda mu, _, *parameters: Cox(mu, *parameters),
    "von_mises": lambda mu, _, kappa: stats.vonmises(kappa, mu),
    "wiener": Wiener,
    "bernoulli": lambda mu, _: stats.bernoulli(mu),
    "binomial": lambda mu, trials: stats.binom(trials.astype(int), mu),
    "beta_binomial": lambda mu, trials, phi: stats.betabinom(trials.astype(int), mu * phi, (1 - mu) * phi),
    "poisson": lambda mu, _: stats.poisson(mu),
    "negbinomial": lambda mu, _, shape: stats.nbinom(shape, shape / (shape + mu)),
    "geometric": lambda mu, _: stats.geom(1 / (1 + mu), loc=-1),
    "zero_one_inflated_beta": lambda mu, _, phi, zoi, coi: ZeroOneInflated(ORACLES["beta"](mu, 0, phi), zoi, coi),
}
ORACLES |= {
    f"hurdle_{name}": with_zeros(name, is_hurdle=True) for name in ("poisson", "negbinomial", "gamma", "lognormal")
}
ORACLES |= {
    f"zero_inflated_{name}": with_zeros(name, is_hurdle=False)
    for name in ("poisson", "negbinomial", "binomial", "beta_binomial", "beta")
}


def oracle(case):
    return ORACLES[case.family.name](case.family.link.mean(case.eta), case.known, *case.parameters)


def log_density(reference, y):
    return (
        reference.logpmf(y) if hasattr(reference, "logpmf") and hasattr(reference.dist, "pmf") else reference.logpdf(y)
    )


def log_probability_between(reference, start, end):
    """log P(start < Y <= end), from the side where it does not cancel."""
    below, above = np.exp(reference.logcdf(end)), np.exp(reference.logsf(start))
    return np.log(
        np.where(below < above, below - np.exp(reference.logcdf(start)), above - np.exp(reference.logsf(end)))
    )
