import textwrap

import pandas as pd
import pytest

import torchbayes as tb
from tests.simulate import dataset

DATA = pd.DataFrame({"y": [1, 2, 4, 30], "x": [-3, -1, 0, 2], "g": list("aabb")})


def test_a_model_prints_as_its_equations_and_priors():
    model = tb.Regression("y ~ x + (x | g)", DATA, "lognormal", priors={"b": "normal(0, 0.1)"})
    assert str(model) == textwrap.dedent("""\
        Family:  lognormal (link: identity)
        Formula: y ~ x + (x | g)
        Data:    4 rows

        y ~ LogNormal(mu, sigma)
        mu = Intercept
           + b_x * (x + 0.5)
           + r_g[g,Intercept]
           + r_g[g,x] * x
        r_g[level] ~ Normal(0, sd_g, cor_g), for 2 levels

        Intercept           ~ student_t(3, 1, 2.5)              (default)
        b_x                 ~ normal(0, 0.1)
        sd_g__Intercept     ~ student_t(3, 0, 2.5) on (0, inf)  (default)
        sd_g__x             ~ student_t(3, 0, 2.5) on (0, inf)  (default)
        cor_g__Intercept__x ~ lkj(1)                            (default)
        sigma               ~ student_t(3, 0, 2.5) on (0, inf)  (default)""")


@pytest.mark.parametrize(
    ("formula", "family", "line"),
    [
        (["y ~ 1", "nu ~ 1"], "student", "log(nu - 1) = Intercept_nu"),
        ("y ~ x", "cumulative", "logit(P(y <= k)) = Intercept[k] - mu"),
        ("y ~ offset(z)", "poisson", "log(mu) = Intercept\n        + offset"),
        ("y | se(s) ~ 1", "gaussian", "with se in place of sigma"),
        ("y | weights(w) ~ 1", "gaussian", "log-likelihood times its weight"),
        ("y | cens(c) ~ 1", "gaussian", f"censored in {(dataset()['c'] != 0).sum()} rows"),
    ],
)
def test_the_equations_show_every_part_of_the_likelihood(formula, family, line):
    assert line in str(tb.Regression(formula, dataset(family), family))


def test_the_prior_summary_says_whose_each_prior_is():
    table = tb.Regression("y ~ x", DATA, priors={"sigma": "uniform(1, 40)"}).prior_summary()
    assert table.to_dict("index") == {
        "Intercept": {"prior": "student_t(3, 3, 2.5)", "source": "default"},
        "b_x": {"prior": "flat", "source": "default"},
        "sigma": {"prior": "uniform(1, 40)", "source": "user"},
    }
