"""The `torchbayes` command. Results go to standard output, and all else to standard error."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from torchbayes.cli.advice import with_options
from torchbayes.cli.arguments import parse
from torchbayes.errors import InputError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        options = parse(argv)
        from torchbayes.cli import commands  # This imports PyTorch, which --help should not wait for.

        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            (commands.demo if options.command == "demo" else commands.fit)(options)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        cause = error if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
        print(f"Error: {with_options(str(cause))}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {with_options(str(message))}", file=sys.stderr)
