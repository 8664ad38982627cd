"""Gives each block its prior: the user's, by the most specific key that they set, or else a default."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torchbayes.errors import PriorError
from torchbayes.parameters.block import Block, Source
from torchbayes.priors import Prior, flat

Widen = Callable[[Prior], Prior | None]  # From a default prior to a wider one, where the data need that.
SomeBlock = TypeVar("SomeBlock", bound=Block)


class PriorBook:
    """Makes blocks, and notes every key that could have set a prior.

    `priors` are the user's, by key. For a saved fit, `defaults` and `sources` give by name the priors that it had and
    where they came from. No key then reaches a block that had a default.
    """

    def __init__(
        self, priors: Mapping[str, Prior], defaults: Mapping[str, Prior], sources: Mapping[str, Source]
    ) -> None:
        self._priors, self._defaults, self._sources = priors, defaults, sources
        self.keys: dict[str, None] = {}
        self.class_keys: set[str] = set()
        self.default_sd = flat()  # The model sets it, for the scales of its terms,
        # And this, where `b_y` and `b` are to reach what `b_mu2_y` does: ("_mu2_y", "_y", "").
        self.endings: tuple[str, ...] = ("",)

    def block(
        self,
        kind: type[SomeBlock],
        name: str,
        default: Prior,
        *,
        parameter_names: tuple[str, ...] | None = None,
        classes: tuple[str, ...] = (),
        by_entry: bool = False,
        widen: Widen | None = None,
        **fields: Any,
    ) -> SomeBlock:
        """The keys are its parameter's name, if it has only one, and then the `classes`.

        With `by_entry`, each of its parameters can be given a prior of its own.
        """
        names = parameter_names or (name,)
        own, *wider = self.endings
        reached = (each.removesuffix(own) + ending for ending in wider for each in classes if each.endswith(own))
        classes = tuple(dict.fromkeys((*classes, *reached)))
        keys = (*names, *classes) if len(names) == 1 and not by_entry else classes
        self.keys.update(dict.fromkeys(reversed(keys)))
        self.class_keys.update(classes)
        key = next((key for key in keys if key in self._priors), None)
        prior, source = self._choose(name, key, default, widen)
        prior = kind.suited(prior, key or name, len(names))
        if by_entry:
            self.keys.update(dict.fromkeys(names))
            given = {**({} if key else self._defaults), **self._priors}
            fields["own_priors"] = {each: kind.suited(given[each], each, 1) for each in names if each in given}
        try:
            prior = prior.truncated(*fields["bounds"]) if "bounds" in fields else prior
        except PriorError as error:
            raise PriorError(f"The prior for {key!r} does not suit {name}. {error}") from None
        return kind.under(prior)(name, names, prior, source, **fields)

    def shrinkage(self, classes: tuple[str, ...]) -> Prior | None:
        """The prior of the first of these classes that has one, if its coefficients are to share it."""
        found = next((each[key] for each in (self._priors, self._defaults) for key in classes if key in each), None)
        if found is None or not found.is_shrinkage:
            return None
        self.keys.update(dict.fromkeys(reversed(classes)))
        return found

    def is_constant(self, name: str) -> bool:
        return name in self._priors and self._priors[name].is_constant

    def _choose(self, name: str, key: str | None, default: Prior, widen: Widen | None) -> tuple[Prior, Source]:
        if key is not None and self._sources.get(name, "user") == "user":
            return self._priors[key], "user"
        if name in self._defaults:
            return self._defaults[name], self._sources.get(name, "default")
        if widen and (wider := widen(default)):
            return wider, "widened default"
        return default, "default"
