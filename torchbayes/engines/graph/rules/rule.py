"""What a rule is."""

from collections.abc import Callable
from typing import Any

# By the name of one of torch's operations. A rule takes its arguments, with `Slots` for each tensor. The result needs
# only the right elements in the right order, so a rule can ignore `keepdim`.
Rules = dict[str, Callable[..., Any]]


class NoRule(Exception):
    """Raised by a rule for a form of its operation that it does not cover."""
