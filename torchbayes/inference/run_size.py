"""Refuses a run that could never end, or never be held, before it takes any memory."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

from torchbayes.errors import InputError, check_count
from torchbayes.model import Program, PyroProgram

MOST_CHAINS, MOST_ITERATIONS = 20_000, 50_000_000
_USUAL_DRAWS = 4000
# Numbers held at a run's peak. For each draw: copies of a parameter, and the statistics and the checks' scratch.
_COPIES, _SCRATCH = 4, 24
# A chain's own state is as large as this many draws.
_CHAIN_STATE = 50
# A window of the warm-up keeps positions and gradients for a dense metric of at most this size.
_MOST_TRACED = 128
_MEMBERSHIP, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class RunSize:
    """What a user asked for. `chains` is None for independent draws."""

    draws: int
    chains: int | None = None
    warmup: int = 0

    def __post_init__(self) -> None:
        check_count("draws", self.draws)
        check_count("warmup", self.warmup, minimum=0)
        if (self.chains or 0) > MOST_CHAINS:
            raise InputError(f"chains must be at most {MOST_CHAINS:,}, not {self.chains:,}. Four are usual.")
        for name, usual in {"draws": "A few thousand in all", "warmup": "A few hundred for each chain"}.items():
            if self._in_all(getattr(self, name)) > MOST_ITERATIONS:
                raise InputError(
                    f"{self._spelt(name)} is past the limit of {MOST_ITERATIONS:,} in all. {usual} are usually enough."
                )

    def check_memory(self, source: Program | PyroProgram, *, may_defer: bool = False, effect_copies: int = 1) -> None:
        """`may_defer` says that the group effects might not be drawn until they are read.

        A run of the usual length is then never refused on their account, since it can be summarised without them.
        """
        terms = source.groups if isinstance(source, Program) else ()
        num_parameters, num_draws = len(source.parameter_names), self._in_all(self.draws)
        num_effects = sum(term.num_effects for term, _ in terms)
        if may_defer and num_draws <= _USUAL_DRAWS:
            num_effects = 0
        size = num_parameters + num_effects
        numbers = {
            "draws": num_draws * (_COPIES * num_parameters + effect_copies * num_effects + _SCRATCH),
            "chains": int(self.chains or 0) * _CHAIN_STATE * size,
            "warmup": self._in_all(self.warmup) * min(size, _MOST_TRACED),
        }
        if (needed := 8 * sum(numbers.values())) > (available := memory_limit()):
            name = max(numbers, key=numbers.__getitem__)
            effects = f" and {num_effects:,} group effects" if num_effects else ""
            raise InputError(
                f"{self._spelt('draws' if name == 'chains' else name)} would take about {needed / 1e9:,.1f} GB for "
                f"{num_parameters:,} parameters{effects}, and there are {available / 1e9:,.1f} GB of memory. "
                f"Lower {name}."
            )

    def _in_all(self, count: int) -> int:
        # As Python's integers, since NumPy's overflow.
        return int(count) * int(self.chains or 1)

    def _spelt(self, name: str) -> str:
        return f"{name}={getattr(self, name):,}" + (f" with chains={self.chains:,}" if self.chains else "")


def memory_limit() -> float:
    """In bytes: the machine's memory or, on Linux, what a container or a batch job is allowed, if that is less."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no `sysconf`.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _control_group_limits():
        with contextlib.suppress(ValueError, OSError):  # With no limit, the file is missing or says "max".
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit > 0)


def _control_group_limits() -> list[Path]:
    """The files that may limit this process's group and those above it, in versions 2 and 1 of the interface."""
    places = {"": (_CONTROL_GROUPS, "memory.max"), "memory": (_CONTROL_GROUPS / "memory", "memory.limit_in_bytes")}
    paths = []
    with contextlib.suppress(ValueError, OSError):
        for _, controller, group in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            if controller in places:
                (top, name), own = places[controller], Path(group.lstrip("/"))
                paths += [top / folder / name for folder in (own, *own.parents)]
    return paths
