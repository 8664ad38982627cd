"""From a list of steps to what the executor runs: only the steps that are needed, in few loops and little memory."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchbayes.engines.graph import executor
from torchbayes.engines.graph.executor import CALLS, CODES, LOOP, NUMBER, SINGLES, TILE, TILED, WHOLE, Program
from torchbayes.engines.graph.matrices import Result
from torchbayes.engines.graph.operations import OPERATIONS
from torchbayes.engines.graph.steps import ZERO, Operand, Run, Step, Steps
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.lanes import WIDTH
from torchbayes.numerics.native import Packed, zeros

# The work of a step, where that of one multiplication in a loop is 1.
_CHEAP = {"add", "subtract", "multiply", "multiply_add", "where", "less", "less_equal", "equal", "maximum", "minimum"}
_SINGLE_WORK, _FUNCTION_WORK, _STEP_WORK = 16, 8, 100
_ARGUMENTS = {int: ctypes.c_int, float: ctypes.c_double, str: lambda letter: ctypes.c_char(letter.encode())}


class Untraceable(Exception):
    """The message completes "The model cannot run as compiled code, because ..."."""


class Schedule:
    """A function from the inputs to the number in the slot `value`, and to those in `outputs`."""

    def __init__(self, steps: Steps, value: int, outputs: Integers) -> None:
        self.num_inputs, self.num_outputs = steps.steps[0].size, len(outputs)
        results = np.append(outputs, value)
        plan = _Plan(steps, results)
        layout = _Layout(plan, results)
        self.work = sum(_work(steps.steps[number]) for number in plan.sources)
        self._size, self._numbers = layout.size, layout.numbers
        self._results = layout.places(results).astype(np.uint32)
        self._shared: dict[Any, Any] = {}  # All threads read the same data and indices.
        groups = []
        tables: dict[int, list[Any]] = {SINGLES: [], LOOP: [], CALLS: []}
        for (_, kind, length), members in plan.groups:
            first = len(table := tables[kind])
            for number in members:
                if kind == SINGLES:
                    step = steps.steps[number]
                    table.append((CODES[step.kind], *step.operands, ZERO, ZERO)[:4])
                else:
                    table += self._rows_of_calls(layout, number) if kind == CALLS else [self._row(layout, number)]
            groups.append((kind, first, len(table), layout.bases[members[0]] if kind == SINGLES else length))
        self._groups = np.array(groups, np.int64).reshape(-1, 4)
        coded = np.array(tables[SINGLES], np.int64).reshape(-1, 4)
        coded[:, 1:] = layout.places(coded[:, 1:])
        self._singles = coded.astype(np.uint32).ravel()
        # A word, and whether it is an address that counts from a workspace's start.
        self._loops = np.array(tables[LOOP], np.int64).reshape(-1, 9, 2)
        self._calls = np.array(tables[CALLS], np.int64).reshape(-1, 1 + executor.MOST_ARGUMENTS, 2)

    def workspace(self) -> Packed:
        memory = zeros(self._size)
        memory[self.num_inputs : self.num_inputs + len(self._numbers)] = self._numbers
        loops, calls = (each[..., 0] + memory.ctypes.data * each[..., 1] for each in (self._loops, self._calls))
        value, outputs = int(self._results[-1]), self._results[:-1]
        program = Program(memory, self.num_inputs, self._groups, self._singles, loops, calls, value, outputs)
        return Packed(program, keep=self._shared)

    def _row(self, layout: "_Layout", number: int) -> list[tuple[int, int]]:
        step, tiled = layout.steps.steps[number], layout.plan.tiled
        row = [(CODES[step.kind], 0), (8 * layout.bases[number], 1), (TILED if number in tiled else WHOLE, 0)]
        for operand in step.operands:
            is_tiled = isinstance(operand, Run) and layout.steps.owner(operand.start) in tiled
            kind = TILED if is_tiled else WHOLE if isinstance(operand, Run) else NUMBER
            row += [self._address(layout, operand), (kind, 0)]
        if step.kind in ("gather", "scatter"):
            indices = layout.places(step.detail) if step.kind == "gather" else step.detail
            self._shared[number] = np.pad(indices.astype(np.uint32), (0, WIDTH))
            row += [(self._shared[number].ctypes.data, 0), (TILED, 0), (8 * step.size, 0), (TILED, 0)]
        return [*row, *[(0, 0), (TILED, 0)] * 3][:9]

    def _rows_of_calls(self, layout: "_Layout", number: int) -> Iterable[list[tuple[int, int]]]:
        def address(argument: Any) -> tuple[int, int]:
            if isinstance(argument, Run):
                return self._address(layout, argument)
            if isinstance(argument, Result):
                return 8 * (layout.bases[number] + argument.offset), 1
            kind = type(argument)
            return ctypes.addressof(self._shared.setdefault((kind, argument), _ARGUMENTS[kind](argument))), 0

        for function, arguments in layout.steps.steps[number].detail[0]:
            yield [(function, 0), *map(address, arguments), *[(0, 0)] * (executor.MOST_ARGUMENTS - len(arguments))]

    def _address(self, layout: "_Layout", operand: Operand) -> tuple[int, int]:
        if not isinstance(operand, Run) or operand.start > 0:
            return 8 * int(layout.places(np.array(_first(operand)))), 1
        if operand not in self._shared:
            self._shared[operand] = zeros(operand.length + WIDTH)
            self._shared[operand][: operand.length] = layout.steps.values_in(operand)
        return self._shared[operand].ctypes.data, 0


class _Plan:
    """Which steps run, and together with which.

    A step may share a loop with one that it reads place by place. Otherwise it must be at a later level. Each level has
    its single numbers first, then a loop for each length, and then its calls.
    """

    def __init__(self, steps: Steps, results: Integers) -> None:
        self.steps, self.starts = steps, np.array(steps.starts)
        self.kept = self.owners(results)
        self.sources = self._needed()
        self.readers: dict[int, list[int]] = defaultdict(list)
        for number, sources in self.sources.items():
            for source in sources:
                self.readers[source].append(number)
        levels, groups = self._levels(), defaultdict(list)
        for number in self.sources:
            step = steps.steps[number]
            groups[levels[number], _kind(step), step.length].append(number)
        self.groups = sorted(groups.items())
        self.group_of = {number: place for place, (_, members) in enumerate(self.groups) for number in members}
        # These are read only within their own loop, so one tile of them is enough.
        self.tiled = {
            number
            for number in self.sources
            if steps.steps[number].length and _is_by_place(steps.steps[number]) and number not in self.kept
            if all(self.group_of[reader] == self.group_of[number] for reader in self.readers[number])
        }

    def owners(self, slots: Integers) -> set[int]:
        counts = np.bincount(self.starts.searchsorted(slots[slots > 0], side="right") - 1)
        return set(np.flatnonzero(counts).tolist())

    def _needed(self) -> dict[int, dict[int, int]]:
        """For each step that the results need, in order: the steps that it reads, and by how many levels it follows."""
        steps, needed, found = self.steps.steps, set(self.kept), {}
        for number in range(len(steps) - 1, 0, -1):
            if number not in needed:
                continue
            step = steps[number]
            read = [(each, self.steps.owner(_first(each))) for each in step.operands]
            read += [(ZERO, source) for source in self.owners(step.detail)] if step.kind == "gather" else []
            gaps: dict[int, int] = {}
            for operand, source in read:
                if source > 0:
                    maker = steps[source]
                    is_aligned = operand == (maker.start, maker.length) and (
                        _is_by_place(maker) or maker.kind == "cumsum"
                    )
                    follows = _kind(maker) < _kind(step) or _kind(maker) == _kind(step) != LOOP
                    gaps[source] = max(gaps.get(source, 0), not (follows or (is_aligned and _kind(step) == LOOP)))
            found[number] = gaps
            needed.update(gaps)
        if unknown := [steps[number].detail for number in found if steps[number].kind == "unknown"]:
            raise Untraceable(unknown[-1])
        return dict(reversed(found.items()))

    def _levels(self) -> dict[int, int]:
        """As early as can be. Then a run is put off until it is first read, so that it need not be stored."""
        levels: dict[int, int] = {}
        for number, sources in self.sources.items():
            levels[number] = max((levels[source] + gap for source, gap in sources.items()), default=0)
        for number in reversed(self.sources):
            step, readers = self.steps.steps[number], self.readers[number]
            if step.length and _is_by_place(step) and readers:
                levels[number] = min(levels[reader] - self.sources[reader][number] for reader in readers)
        return levels


class _Layout:
    """A workspace holds the point, the constants that are read singly, the single results, and then the runs.

    A run's room is used again once its last reader has had it.
    """

    def __init__(self, plan: _Plan, results: Integers) -> None:
        self.plan, self.steps, steps = plan, plan.steps, plan.steps.steps
        read = [each for number in plan.sources for each in steps[number].operands if isinstance(each, int)]
        gathered = [steps[number].detail for number in plan.sources if steps[number].kind == "gather"]
        self._constants = np.unique(
            np.concatenate([each[each <= 0] for each in (results, np.array([ZERO, *read]), *gathered)])
        )
        self.numbers: Floats = self.steps.values(self._constants)
        self.bases = np.zeros(len(steps), np.intp)
        self.size = steps[0].size + len(self.numbers)
        for number in (number for (_, kind, _), members in plan.groups if kind == SINGLES for number in members):
            self.bases[number], self.size = self.size, self.size + 1
        self.size = _in_vectors(self.size) + WIDTH
        self._free: dict[int, list[int]] = defaultdict(list)
        self._place_runs()
        self.size += WIDTH
        if self.size >= 2**32:
            raise Untraceable(f"one gradient would take {8 * self.size / 1e9:,.0f} GB of memory")

    def places(self, slots: Integers) -> Integers:
        owners = self.plan.starts.searchsorted(slots, side="right") - 1
        constants = self.steps.steps[0].size + self._constants.searchsorted(slots)
        return np.where(slots > 0, self.bases[owners] + slots - self.plan.starts[owners], constants)

    def _place_runs(self) -> None:
        plan, ending = self.plan, defaultdict(list)
        for place, ((_, kind, _), members) in enumerate(plan.groups):
            # A tile's room is in use again on the next round of the loop, so it may pass only to another tile.
            tiles: dict[int, list[int]] = defaultdict(list)
            for number in members if kind != SINGLES else ():
                for source in plan.sources[number]:
                    if source in plan.tiled and plan.readers[source][-1] == number:
                        tiles[self._room(source)].append(self.bases[source])
                room = self._room(number)
                if free := (number in plan.tiled and tiles[room]) or self._free[room]:
                    self.bases[number] = free.pop()
                else:
                    self.bases[number], self.size = self.size, self.size + room
                if number not in plan.tiled and number not in plan.kept:
                    ending[max(plan.group_of[reader] for reader in plan.readers[number])].append(number)
            for room, bases in tiles.items():
                self._free[room] += bases
            for number in ending.pop(place, ()):
                self._free[self._room(number)].append(self.bases[number])

    def _room(self, number: int) -> int:
        size = self.steps.steps[number].size
        return _in_vectors(min(size, TILE) if number in self.plan.tiled else size)


def _kind(step: Step) -> int:
    return CALLS if step.kind == "call" else LOOP if step.length else SINGLES


def _is_by_place(step: Step) -> bool:
    """Whether each element of its result is made apart from the others."""
    return step.kind in OPERATIONS or step.kind == "gather"


def _first(operand: Operand) -> int:
    return operand.start if isinstance(operand, Run) else operand


def _in_vectors(size: int) -> int:
    return -(-size // WIDTH) * WIDTH


def _work(step: Step) -> int:
    if step.kind == "call":
        return 10 * _STEP_WORK + step.size + step.detail[1]
    weight = 1 if step.kind in _CHEAP or step.kind == "dot" else _FUNCTION_WORK
    return _STEP_WORK + weight * step.length if step.length else _SINGLE_WORK * weight
