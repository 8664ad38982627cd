"""The syntax of what follows the bar in a group term: a factor, `gr()` with its options, or `mm()`."""

from dataclasses import dataclass

from torchbayes.errors import FormulaError, check_choice
from torchbayes.formula.constants import TRUE, flag
from torchbayes.formula.factors import label_of
from torchbayes.formula.interpreter import bind
from torchbayes.formula.syntax import Call, Literal, Node


@dataclass(frozen=True)
class Grouping:
    """The options of one grouping factor."""

    by: Node | None = None
    cov: Node | None = None
    is_student: bool = False
    shared_as: str | None = None  # The p of (1 | p | g), or the `id`.
    members: tuple[Node, ...] = ()  # Those of mm(),
    weights: tuple[Node, ...] = ()  # with their weights,
    is_scaled: bool = True  # and whether those are made to add up to 1 in each row.

    @property
    def variables(self) -> tuple[Node, ...]:
        """What it reads beside the factor."""
        return *self.members, *self.weights, *([self.by] if self.by else [])


def read_grouping(node: Node) -> tuple[Node, Grouping, bool]:
    """The factor, its options, and whether its effects may be correlated."""
    if not (isinstance(node, Call) and node.function in ("gr", "mm")):
        return node, Grouping(), True
    options = bind(node, _gr if node.function == "gr" else _mm)
    if "pw" in options:
        raise FormulaError(f"In {node.text!r}: brms has the option pw, but torchbayes does not. Remove it.")
    dist = options["dist"].value if isinstance(options.get("dist"), Literal) else options.get("dist", "gaussian")  # type: ignore[attr-defined]
    check_choice(f"dist in {node.function}()", getattr(dist, "text", dist), ("gaussian", "student"))
    if "cov" in options and ("by" in options or dist == "student"):
        raise FormulaError(f"In {node.text!r}, cov cannot be combined with by or dist. Keep one of them.")
    members, weights = _members(node, options.get("weights")) if node.function == "mm" else ((), ())
    grouping = Grouping(
        options.get("by"),
        options.get("cov"),
        dist == "student",
        label_of_id(options.get("id")),
        members,
        weights,
        flag(options.get("scale", TRUE)),
    )
    if members and grouping.by:
        raise FormulaError(f"In {node.text!r}, mm() cannot be combined with by. Remove that.")
    return options.get("group", node), grouping, flag(options.get("cor", TRUE))


def label_of_id(node: Node | None) -> str | None:
    return label_of(node.value) if isinstance(node, Literal) else node and node.text  # type: ignore[return-value]


def _members(call: Call, weights: Node | None) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    given = weights.arguments if isinstance(weights, Call) and weights.function == "cbind" else ()
    if len(call.arguments) < 2 or (weights and len(given) != len(call.arguments)):
        raise FormulaError(
            f"{call.text!r} needs two or more grouping columns, and a weight for each or for none, as in "
            "mm(a, b, weights = cbind(wa, wb))."
        )
    return call.arguments, given


def _gr(scope, group, *, by=None, cor=None, id=None, pw=None, cov=None, dist=None): ...  # type: ignore[no-untyped-def]


def _mm(scope, *members, weights=None, scale=None, by=None, cor=None, id=None, pw=None, cov=None, dist=None): ...  # type: ignore[no-untyped-def]
