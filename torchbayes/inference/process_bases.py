"""Where `gp()` was given no `k`, finds a basis that is just fine enough before the fit, and checks it afterwards."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy import special

from torchbayes.coordinates.joint import MOST_ROWS
from torchbayes.coordinates.merging import row_weights
from torchbayes.formula import Encoder
from torchbayes.formula.bases.hilbert import MAX_COVARIANCE_ERROR, MAX_LOST_FREEDOM, Resolution
from torchbayes.formula.bases.processes import with_resolutions
from torchbayes.formula.design import Predictor
from torchbayes.inference.modes.laplace import Mode
from torchbayes.inference.nuts.chains import Chains, NutsOptions, dispersed_starts
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws, Program
from torchbayes.numerics.arrays import Floats, Integers, evenly_spaced
from torchbayes.results.prediction import pieces
from torchbayes.terms import GaussianProcess, ScaledTerm

_DRAWS = 64
# A basis that is too coarse distorts the very length scales that would show how fine it must be. So it grows by steps.
_LARGEST_GROWTH = 2
_COVERED = (0.01, 0.96)  # The quantiles of the length scale that it grows to suit.
# Draws keep away from where a basis fails. So it must also suit length scales this many times beyond them.
_MARGIN = 1.5
# And one of this share of the inputs' extent. Far below its own limit a basis is white noise in its few functions,
# and if they were too few, that would fit a slow trend well enough to make a false mode.
_SHORT = 0.06
_WORTH_CUTTING = 0.2  # Of the functions.
# Noise gives a score this large about once in 20 million tests.
_CLEAR_SCORE = 30.0
_STRONG_SHARE = 0.25  # Of the residuals' variance.
_MOST_TESTED = 10_000_000  # Rows times basis functions.
_TRIAL_CHAINS, _TRIAL_WARMUP, _TRIAL_DEPTH = 2, 40, 4


class _Demand(NamedTuple):
    """What some draws ask of a process's basis."""

    lscales: Floats  # (draw, length scale)
    signal: Floats  # (draw,)

    def take(self, chosen: np.ndarray) -> "_Demand":
        return _Demand(self.lscales[chosen], self.signal[chosen])


class _Gradients(NamedTuple):
    """Of the log-likelihood, by row."""

    mean: Floats
    information: Floats  # Their mean square.

    def scores(self, columns: Floats) -> Floats:
        """(Σ g φ)² / Σ (g φ)² for each column φ. It is chi-square with one degree of freedom where φ adds nothing."""
        return (self.mean @ columns) ** 2 / (self.mean**2 @ columns**2 + 1e-300)


def has_free_basis(program: Program) -> bool:
    return bool(_free_processes(program))


def _free_processes(program: Program) -> dict[GaussianProcess, Predictor]:
    """Those whose basis stands for the exact process, each with its linear predictor's rows."""
    return {
        term: rows
        for rows, predictor in zip(program.design.predictors, program.sites.predictors, strict=True)
        for term in predictor.terms
        if isinstance(term, GaussianProcess) and term.basis.stands_for_exact
    }


def refined_encoder(target: RegressionTarget) -> Encoder | None:
    """By a short run at each mode. None if the bases will do, or cannot be bettered."""
    program, targets = target.source, target.at_modes(_TRIAL_CHAINS)
    trials = [_trial_draws(each) for each in targets]
    gradients = [_gradients(program, each) for each in trials]
    found = [_demands(program, *pair) for pair in zip(trials, gradients, strict=True)]
    # The draws of all modes, in proportion to their masses.
    shares = special.softmax([cast(Mode, each.mode).log_mass for each in targets])
    likely = (np.arange(_DRAWS) < _DRAWS * shares[:, None] - 0.5).ravel()
    wanted = {}
    for term in found[0]:
        demand = _Demand(*map(np.concatenate, zip(*(each[term] for each in found), strict=True)))
        wanted[term] = _mended(term, demand.take(likely), program) or _cut(term, demand)
    wanted |= _for_unseen_waves(program, gradients[0], wanted)
    if not (better := [(term.basis, each) for term, each in wanted.items() if each != term.basis.resolution]):
        return None
    return program.encoder.relearned(lambda terms: with_resolutions(terms, better))


def _for_unseen_waves(
    program: Program, gradients: dict[str, _Gradients], planned: dict[GaussianProcess, Resolution]
) -> dict[GaussianProcess, Resolution]:
    """A wave that is too quick for the basis passes for noise, and leaves no trace in the length scale.

    So each function of a finer basis gets a score test. Only a process of one variable has room for that.
    """
    wanted = {}
    for term, rows in _free_processes(program).items():
        basis, own = term.basis, term.basis.resolution
        most = min(own.k + _room(term, program) - term.standard.size, _MOST_TESTED // program.design.num_rows)
        if len(basis.domain.centre) > 1 or most <= max(own.k, planned[term].k):
            continue
        finer = program.encoder.relearned(partial(with_resolutions, changes=[(basis, Resolution(most, own.c))]))
        columns = term.columns(next(each for each in finer.design.predictors if each.parameter == rows.parameter))
        scores = gradients[rows.parameter].scores(columns)
        k = min(round(_MARGIN * (1 + int(scores.argmax()))), most)
        if scores.max() > _CLEAR_SCORE and k > planned[term].k:
            wanted[term] = own._replace(k=k)
    return wanted


def _trial_draws(target: Target) -> Draws:
    """Too few to trust, but nearer to the posterior of the scales than the pilot's normal distribution is."""
    seed, options = np.random.SeedSequence(0), NutsOptions(target.accept_rates[0], _TRIAL_DEPTH, cores=1)
    starts = dispersed_starts(target.density, target.geometry, _TRIAL_CHAINS, np.random.default_rng(0))
    chains = Chains(target.density, target.geometry, starts, options, seed=seed)
    chains.warm_up(_TRIAL_WARMUP)
    return target.draws(chains.sample(_DRAWS).points, seed=seed, cores=1)


def _cut(term: GaussianProcess, demand: _Demand) -> Resolution:
    """In the same boxes, so that only the highest frequencies go."""
    basis, size = term.basis, term.standard.size
    margin = np.exp(np.minimum(2 * np.log(demand.lscales).std(axis=0), np.log(_MARGIN)))  # Less, if they vary little.
    wanted = basis.resolution_for(
        *_with(term, demand._replace(lscales=demand.lscales / margin)), budget=size, c=basis.resolution.c
    )
    wanted = basis.resolution._replace(k=wanted.k)
    return wanted if basis.domain.size(wanted) <= (1 - _WORTH_CUTTING) * size else basis.resolution


def _mended(term: GaussianProcess, demand: _Demand, program: Program) -> Resolution | None:
    """None if the basis will do."""
    basis, budget = term.basis, min(_LARGEST_GROWTH * term.standard.size, _room(term, program))
    shortest, longest = np.quantile(demand.lscales, _COVERED, axis=0)
    too_short, too_long = basis.covariance_error(np.stack([shortest, _MARGIN * longest])) > MAX_COVARIANCE_ERROR
    if basis.is_fine_enough(*demand) and not too_long:
        return None
    covered = _with(term, demand._replace(lscales=demand.lscales.clip(shortest, longest)), _MARGIN * longest)
    wanted = basis.resolution_for(*covered, budget=budget)
    if replace(basis, resolution=wanted).is_fine_enough(*demand):
        return wanted
    # No basis suits both ends, and a larger box would give up the short one.
    is_coarse = too_short or basis.lost_freedom(*demand).mean() > MAX_LOST_FREEDOM
    return basis.resolution_for(*covered, budget=budget, c=basis.resolution.c) if is_coarse else basis.resolution


def _with(term: GaussianProcess, demand: _Demand, *others: Floats) -> _Demand:
    """With a short length scale and these others, for which only the covariance need be right."""
    short = np.full(len(term.lscales), _SHORT * np.ptp(term.basis.domain.probes))
    return _Demand(np.vstack([demand.lscales, short, *others]), np.pad(demand.signal, (0, 1 + len(others))))


def _room(term: GaussianProcess, program: Program) -> int:
    """The functions that it may have. Beyond the size of a joint block, the weights would not be standardised."""
    siblings = next(predictor.terms for predictor in program.sites.predictors if term in predictor.terms)
    spare = MOST_ROWS - sum(each.standard.size for each in siblings if isinstance(each, ScaledTerm))
    return term.standard.size + max(spare, 0) // sum(isinstance(each, GaussianProcess) for each in siblings)


def basis_problems(program: Program, draws: Draws) -> list[str]:
    """For each process whose basis falls short, or that leaves much of the residuals' variance to one of its waves."""
    if not (processes := _free_processes(program)):
        return []
    gradients, least = _gradients(program, draws), max(_CLEAR_SCORE, _STRONG_SHARE * program.design.num_rows)
    coarse = [
        f"The {term.standard.size} basis functions of {term.label} are too few for the length scales that the data "
        "allow, so this is not the posterior of the exact process. Give gp() a larger k, and a larger c if the length "
        "scale is long; or use a smoother kernel, or a prior that rules out the shortest length scales."
        for term, demand in _demands(program, draws, gradients).items()
        if not term.basis.is_fine_enough(*demand)
    ]
    missed = [
        f"The residuals hold a strong, quick wave that {term.label} has not taken up, so the fit may have missed a "
        "mode at a very short length scale. Give its lscale a prior there, or model the wave with sin() and cos()."
        for term, rows in processes.items()
        if gradients[rows.parameter].scores(term.columns(rows)).max() > least
    ]
    return coarse + missed


def _demands(program: Program, draws: Draws, gradients: dict[str, _Gradients]) -> dict[GaussianProcess, _Demand]:
    values, demands = program.site_values(draws.values.reshape(-1, len(draws.names))[_some(draws)]), {}
    for term, rows in _free_processes(program).items():
        lscales = np.column_stack([values[block.name] for block in term.lscales])
        # The process's prior variance in each row, times that row's information.
        signal = term.sds(values).numpy() ** 2 @ (gradients[rows.parameter].information @ term.columns(rows) ** 2)
        demands[term] = _Demand(lscales, signal)
    return demands


def _some(draws: Draws) -> Integers:
    return evenly_spaced(draws.values[..., 0].size, _DRAWS)


def _gradients(program: Program, draws: Draws) -> dict[str, _Gradients]:
    """By each linear predictor."""
    chosen = _some(draws)
    moments: dict[str, list[np.ndarray]] = {}
    for piece in pieces(program, draws, program.design, chosen=chosen, seed=np.random.SeedSequence(0)):
        with torch.enable_grad():
            shape = (len(chosen), piece.equations.design.num_rows)
            etas = {name: eta.expand(shape).clone().requires_grad_() for name, eta in piece.etas.items()}
            total = piece.equations.log_likelihood(piece.values, etas).sum()
            gradients = torch.autograd.grad(total, list(etas.values()), materialize_grads=True)
            for name, gradient in zip(etas, gradients, strict=True):
                own = gradient.nan_to_num()
                moments.setdefault(name, []).append(torch.stack([own.mean(0), own.square().mean(0)]).numpy())
    # A weight is in each gradient, and so would count twice.
    weights = {each.label: np.maximum(row_weights(each), 1e-300) for each in program.design.responses}
    owners = {rows.parameter: rows.owner for rows in program.design.predictors}
    whole = {name: np.hstack(parts) for name, parts in moments.items()}
    return {name: _Gradients(mean, squares / weights.get(owners[name], 1)) for name, (mean, squares) in whole.items()}
