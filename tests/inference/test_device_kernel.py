"""The sampler that keeps its chains on a GPU, run on CPU tensors beside the compiled one."""

import ctypes

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulate import assert_moments
from torchbayes.engines import Geometry
from torchbayes.engines.density import DeviceDensity
from torchbayes.inference.nuts import chains as chains_module
from torchbayes.inference.nuts.chains import Chains, NutsOptions
from torchbayes.inference.nuts.device_run import STEPS_BETWEEN_READS, DeviceRun
from torchbayes.inference.nuts.kernel import sampler
from torchbayes.inference.nuts.state import CURRENT, STATE

NUM_CHAINS = 6


class Curved(DeviceDensity):
    """x₀ is normal, and x₁ is normal about x₀². The others have unequal scales. Past a wall there is no density."""

    device = torch.device("cpu")

    def __init__(self, size, wall=np.inf):
        self.size, self.wall, self.scales = size, wall, torch.logspace(-1, 0.7, size - 2, dtype=torch.float64)

    def on_device(self, points):
        first, gap, rest = points[:, :1], points[:, 1:2] - points[:, :1] ** 2 / 2, points[:, 2:] / self.scales
        value = -torch.cat([first, gap, rest], dim=1).square().sum(1, keepdim=True) / 2
        return torch.cat([value.where(first < self.wall, torch.nan), gap * first - first, -gap, -rest / self.scales], 1)


def chains_on(density, num_dense, max_depth=5, count=NUM_CHAINS, reach=1):
    rng = np.random.default_rng(0)
    dense_scale = np.eye(num_dense) + np.tril(rng.normal(0, 0.2, (num_dense, num_dense)), -1)
    geometry = Geometry(rng.normal(0, 0.1, density.size), dense_scale, rng.uniform(0.5, 2, density.size - num_dense))
    starts = -reach * rng.random((count, density.size))
    return Chains(density, geometry, starts, NutsOptions(0.8, max_depth, 1), seed=np.random.SeedSequence(1))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(chains_module, "_HOST", None)


def noise_of(step, size):
    """For each chain: uniforms for a leaf, a half and a direction, and then those that make a momentum."""
    return np.random.default_rng(step).random((NUM_CHAINS, 3 + size + size % 2))


def scripted_step(run, step):
    kernel, noise = run.kernel, noise_of(step, run.density.size)
    first, second = np.split(noise[:, 3:], 2, axis=1)
    radius, angle = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * (second - 0.5)
    kernel.normals.copy_(
        torch.tensor(np.hstack([radius * np.sin(angle), radius * np.cos(angle)])[:, : run.density.size])
    )
    kernel.uniforms.copy_(torch.tensor(noise[:, :3].T))
    kernel.answers.copy_(run.density.on_device(kernel.queries))
    kernel.advance()


def scripted_run(chains):
    """Of the compiled kernel, which asks for its uniforms one by one. Its state shows what each is for."""
    drive, size = chains._drive, chains.density.size

    @ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)
    def uniform(chain):
        now, then = chains._states[chain, 0], before[chain, 0]
        if now["iteration"] > then["iteration"] or not then["has_gradient"]:
            return next(for_trajectory[chain], noise[chain, 2])
        return noise[chain, 2 if now["depth"] > then["depth"] else int(now["leaves"] > then["leaves"])]

    for number, packed in enumerate(drive.keep):
        words = packed._words
        (place,) = np.flatnonzero(words == packed.struct.next_uniform).tolist() or [packed.place]
        words[place : place + 2], packed.place = (ctypes.cast(uniform, ctypes.c_void_p).value, number), place
    for step in range(10**6):
        noise, before = noise_of(step, size), chains._states.copy()
        for_trajectory = [iter(each[3:]) for each in noise]
        drive.struct.log_densities[:], chains._answers[:] = chains.density(chains._queries)
        if not sampler()(drive.address, 0, NUM_CHAINS, 1):
            return


@pytest.mark.parametrize(("size", "num_dense", "max_depth"), [(2, 2, 4), (7, 3, 7), (12, 0, 2)])
def test_it_makes_the_same_draws_from_the_same_random_numbers(size, num_dense, max_depth, monkeypatch):
    """Rounding grows along a chain, so each run is short, and the device's chains start it where the others do."""
    load = chains_module.DeviceKernel.load

    def load_and_count(kernel, *arguments):
        kernel.steps = iter(range(10**6))
        load(kernel, *arguments)

    monkeypatch.setattr(chains_module.DeviceKernel, "load", load_and_count)
    monkeypatch.setattr(DeviceRun, "step", lambda run: scripted_step(run, next(run.kernel.steps)))
    monkeypatch.setattr(Chains, "_run_in_batches", scripted_run)
    on_host, on_device = (chains_on(Curved(size, wall=1.2), num_dense, max_depth, reach=9) for _ in range(2))
    seen = []
    for is_adapting in (True, True, True, False, False):
        on_device._states[:], on_device._positions[:] = on_host._states, on_host._positions
        results = []
        for host, chains in {"cpu": on_host, None: on_device}.items():
            monkeypatch.setattr(chains_module, "_HOST", host)
            draws = chains._prepare(8, is_adapting=is_adapting)
            chains._adapt(8, max_depth) if is_adapting else chains._run(0, 8, max_depth)
            adapted = [chains._states[name] for name in STATE.names if "log_step" in name or name == "is_falling"]
            results.append([chains._statistics, draws, chains._positions[:, CURRENT], *chains._traces, *adapted])
            results[-1] += [chains._moments] * is_adapting
        for expected, found in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
        seen.append(on_host._statistics)
    depths, steps, diverging = np.concatenate(seen).reshape(-1, 7).T[4:]
    # Trajectories ended in every way: by a divergence, by a turn within a subtree, and at the greatest depth.
    assert diverging.any()
    assert max_depth < 3 or ((steps != 2**depths - 1) & (diverging == 0)).any()
    assert depths.max() == max_depth
    assert ((steps > 2 ** (depths + 1)) & (diverging == 0)).any() or max_depth < 3  # And steps were divided.


@pytest.mark.usefixtures("as_on_a_gpu")
def test_it_samples_the_right_distribution():
    chains = chains_on(density := Curved(5), num_dense=3, max_depth=6, count=64)
    chains.warm_up(80)
    points = chains.sample(100, until_divergence=False).points
    assert_moments(points[..., 0], 0, 1)
    assert_moments(points[..., 1], 0.5, 1.5)
    assert_moments(points[..., 4], 0, density.scales[-1].item() ** 2)


class Traffic(TorchFunctionMode):
    """Counts the numbers that pass between tensors and the host."""

    READS = ("numpy", "tolist", "item", "cpu", "__int__", "__float__", "__bool__", "__index__", "__array__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ in self.READS:
            self.count += args[0].numel()
        elif function.__name__ in ("tensor", "as_tensor", "from_numpy"):
            self.count += result.numel()
        return result


class Launches(TorchDispatchMode):
    count = 0
    _should_skip_dynamo = classmethod(lambda cls: False)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.usefixtures("as_on_a_gpu")
def test_the_hosts_work_in_a_step_does_not_grow(monkeypatch):
    run, found = DeviceRun.run, []

    def watched(self, iterations, on_progress):
        reads = []
        with Traffic() as traffic, Launches() as launches:
            run(self, iterations, reads.append)
        found.append((traffic.count / len(reads), launches.count / len(reads) / STEPS_BETWEEN_READS))

    monkeypatch.setattr(DeviceRun, "run", watched)
    for size, count in [(4, 2), (300, 50)]:
        chains_on(Curved(size), num_dense=2, max_depth=3, count=count).sample(3)
    assert found[0] == found[1]
    assert found[0][0] == 1


def test_the_count_would_catch_the_hosts_sampler():
    with Traffic() as traffic:
        chains_on(Curved(300), num_dense=2, max_depth=3, count=50).sample(1)
    assert traffic.count > 50 * 300
