"""Writes an HDF5 file so that a failure costs neither the process nor an older file.

HDF5 does not recover from a failed write: it cannot close the file, and crashes the process later. So it is never
told of one. Building the file in memory would also do that, but would double a fit of gigabytes.
"""

import io
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

# Writes into an open h5netcdf file, and yields wherever it may be stopped.
Fill = Callable[[Any], Iterator[None]]


def write_whole(target: Path, fill: Fill) -> None:
    """Write beside the target, and then take its place in one step."""
    with TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        path = Path(folder, "fit.nc")
        # Ctrl-C is raised in the main thread only. Inside a call from HDF5, it would be one more failed write.
        with _Draft(path, "w+") as draft, ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(_fill, draft, fill).result()
            except BaseException as error:
                draft.failure = error
                raise
            if draft.failure:
                raise draft.failure
            os.fsync(draft.fileno())
        if target.exists():
            shutil.copymode(target, path)
        path.replace(target)


def _fill(draft: "_Draft", fill: Fill) -> None:
    import h5netcdf

    with h5netcdf.File(draft, "w") as file:
        for _ in fill(file):
            if draft.failure:
                break


class _Draft(io.FileIO):
    """A file whose writes seem never to fail. From the first `failure` on they go to memory, to be read back."""

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self.failure: BaseException | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        whole, start, done = memoryview(data).cast("B"), self.tell(), 0
        try:
            while done < len(whole) and not self.failure:
                done += super().write(whole[done:])
        except OSError as error:
            self.failure = error
        if done < len(whole):
            self._unwritten.append((start, bytes(whole)))
            self.seek(start + len(whole))
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        whole, start = memoryview(buffer).cast("B"), self.tell()
        try:
            done = super().readinto(whole) or 0
        except OSError as error:  # A network disk can report a failed write this late.
            self.failure, done = self.failure or error, 0
        whole[done:] = bytes(len(whole) - done)
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(whole), offset + len(data))
            if low < high:
                whole[low - start : high - start] = data[low - offset : high - offset]
        self.seek(start + len(whole))
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0
