"""Models side by side, for a terminal, a page or a paper."""

import html
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.checks import check_fit, check_named
from torchbayes.analysis.description import describe
from torchbayes.analysis.quantities import pick
from torchbayes.analysis.result import METHODS, Result
from torchbayes.errors import InputError, check_choice, check_count, check_flag
from torchbayes.results import Fit
from torchbayes.results.display import fit_heading, sections
from torchbayes.results.summary import ESTIMATES

_MODEL, _POPULATION, _DERIVED = "Model", "Population-level effects", "Quantities"
_MOST_DIGITS = 15
_TWIPS_ACROSS, _TWIPS_FOR_NAMES = 9000, 3000  # A twip is 1/1440 of an inch.
_LATEX = str.maketrans(
    {
        **{sign: "\\" + sign for sign in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as part of the line break before it.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


@dataclass(frozen=True, eq=False, repr=False)
class Table(Result):
    """`frame` holds the cells as text, by (section, parameter) and model. Every format escapes them."""

    frame: pd.DataFrame
    caption: str

    def to_text(self) -> str:
        rows = [self._header(str), *([title] if title else cells for title, cells in self._rows(str))]
        widths = [max(len(row[column]) for row in rows if len(row) > 1) for column in range(len(rows[0]))]

        def line(row: list[str]) -> str:
            if len(row) == 1:
                return row[0]
            return "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()

        return "\n".join([*map(line, rows), "", self.caption])

    def to_markdown(self) -> str:
        blanks = [""] * self.frame.shape[1]
        rows = [self._header(_markdown), [":--", *["--:"] * len(blanks)]]
        rows += [[f"**{title}**", *blanks] if title else cells for title, cells in self._rows(_markdown)]
        return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", _markdown(self.caption)])

    def to_html(self) -> str:
        header = "".join(f'<th scope="col">{cell}</th>' for cell in self._header(html.escape))
        lines = [
            "<table>",
            f"<caption>{html.escape(self.caption)}</caption>",
            f"<thead><tr>{header}</tr></thead>",
        ]
        lines.append("<tbody>")
        for title, cells in self._rows(html.escape):
            heading = f'<th colspan="{self.frame.shape[1] + 1}" style="text-align: left">{title}</th>'
            lines.append(f"<tr>{heading if title else ''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
        return "\n".join([*lines, "</tbody>", "</table>"])

    def to_latex(self) -> str:
        """A `tabular` that needs no package."""
        count = self.frame.shape[1]

        def across(text: str) -> str:
            return rf"\multicolumn{{{count + 1}}}{{l}}{{{text}}} \\"

        lines = [
            rf"\begin{{tabular}}{{l{'r' * count}}}",
            r"\hline",
            " & ".join(self._header(_latex)) + r" \\",
        ]
        for title, cells in self._rows(_latex):
            lines += [r"\hline", across(rf"\textit{{{title}}}")] if title else [" & ".join(cells) + r" \\"]
        return "\n".join([*lines, r"\hline", across(_latex(self.caption)), r"\end{tabular}"])

    def to_rtf(self) -> str:
        """Rich text. Saved as an .rtf file, it opens in a word processor as a table that can be pasted and edited."""
        edges = np.linspace(_TWIPS_FOR_NAMES, _TWIPS_ACROSS, self.frame.shape[1] + 1).astype(int).tolist()
        rows = [self._header(_rtf), *([rf"{{\i {title}}}"] if title else cells for title, cells in self._rows(_rtf))]
        lines = [r"{\rtf1\ansi\deff0{\fonttbl{\f0\froman Times New Roman;}}\fs20"]
        for number, cells in enumerate(rows):
            rules = r"\clbrdrt\brdrs" * (number == 0) + r"\clbrdrb\brdrs" * (number in (0, len(rows) - 1))
            layout = "".join(rf"{rules}\cellx{edge}" for edge in edges[-len(cells) :])
            text = "".join(rf"\pard\intbl\q{'r' if place else 'l'} {cell}\cell" for place, cell in enumerate(cells))
            lines.append(rf"\trowd\trgaph80{layout}{text}\row")
        return "\n".join([*lines, rf"\pard {_rtf(self.caption)}\par}}"])

    def __str__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def _header(self, escape: Callable[[str], str]) -> list[str]:
        return ["", *(escape(_one_line(name)) for name in self.frame.columns)]

    def _rows(self, escape: Callable[[str], str]) -> Iterator[tuple[str, list[str]]]:
        """A section's title with no cells, or no title and a row's cells."""
        for title, section in self.frame.groupby(level="section", sort=False):
            if title:
                yield escape(_one_line(title)), []
            for row in section.droplevel("section").itertuples():
                yield "", [escape(_one_line(cell)) for cell in row]


def table(
    fits: Mapping[str, Fit | pd.DataFrame],
    *,
    parameters: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    digits: int | None = None,
    exponentiate: bool = False,
    prob: float = 0.95,
) -> Table:
    """Each model's means and equal-tailed intervals, in a column of its own.

    Print the result, or call its `to_markdown`, `to_html`, `to_latex` or `to_rtf`.

    Args:
        fits: By name: fits, or draws such as those of `avg_comparisons(..., summary=False)`.
        parameters: Names, in which `*` stands for any text. By default those that a fit prints.
        labels: Text to show in place of the names of rows or of sections.
        digits: Decimals. By default each column has those that show two digits of its smallest sd.
        exponentiate: Show exp of the population-level effects' means and bounds, such as odds or rate ratios.
    """
    check_named("table", fits)
    check_flag("exponentiate", exponentiate)
    if digits is not None:
        check_count("digits", digits, minimum=0)
        if digits > _MOST_DIGITS:
            raise InputError(f"digits is {digits}, and a number has no more than {_MOST_DIGITS}. Ask for fewer.")
    found = [_estimates(repr(name), each, prob, exponentiate) for name, each in fits.items()]
    shown = list(pick(dict.fromkeys(name for each in found for _, name in each.index), parameters))
    columns = [
        _cells(each[each.index.isin(shown, level=1)], digits) | (_facts(fit) if isinstance(fit, Fit) else {})
        for each, fit in zip(found, fits.values(), strict=True)
    ]
    ranks = {name: rank for rank, name in enumerate(shown)}
    keys = dict.fromkeys(key for column in columns for key in column)
    ordered = sorted(keys, key=lambda key: (_place(key[0]), ranks.get(key[1], 0) * (key[0] != _MODEL)))
    named = _checked_labels(labels, [*(part for each in found for key in each.index for part in key), *chain(*keys)])
    frame = pd.DataFrame(
        [[column.get(key, "") for column in columns] for key in ordered],
        pd.MultiIndex.from_tuples(
            [[named.get(part, part) for part in key] for key in ordered], names=["section", "parameter"]
        ),
        [str(name) for name in fits],
    )
    note = ". Coefficients are exponentiated" * exponentiate
    return Table(frame, f"Mean [{100 * prob:g}% interval]{note}")


def _checked_labels(labels: Any, known: list[str]) -> dict[str, str]:
    if not isinstance(labels, Mapping | None):
        raise InputError(f"labels must be a dict such as {{'b_x': 'Dose'}}, not {labels!r}.")
    for name in labels or ():
        check_choice("name in labels", name, list(dict.fromkeys(known)))
    return {name: str(text) for name, text in (labels or {}).items()}


def _place(title: str) -> tuple[int, str]:
    """A special term names its own section, which comes after the population-level effects."""
    places = {"Population": 0, "Group": 2, "Family": 3, "Parameters": 4, _MODEL: 5}
    return places.get(re.split("[ -]", title)[0], 1), title


def _estimates(role: str, source: Any, prob: float, exponentiate: bool) -> pd.DataFrame:
    """By (section, parameter)."""
    if isinstance(source, pd.DataFrame):
        if set(ESTIMATES) <= set(source.columns):
            raise InputError(f"{role} is a table of estimates. Pass the draws behind it, from summary=False.")
        parts = {_DERIVED: describe(source, prob=prob)}
    else:
        check_fit(role, source)
        if exponentiate and not source.is_regression:
            raise InputError(f"{role} is a Pyro model, whose coefficients are unknown. Pass np.exp of its draws.")
        summary = source.summary(prob=prob)
        # Models can differ in a group's number of levels, so that moves out of the title.
        parts = {
            re.sub(r" \([\d,]+ levels\)$", "", title): summary.loc[rows.index]
            for title, rows in sections(source).items()
        }
    found = pd.concat(parts or {_POPULATION: summary})[ESTIMATES]
    if exponentiate:
        rows = found.index.isin([_POPULATION, _DERIVED], level=0)
        with np.errstate(over="ignore"):
            found.loc[rows, ["mean", "lower", "upper"]] = np.exp(found.loc[rows, ["mean", "lower", "upper"]])
        found.loc[rows, "sd"] *= found.loc[rows, "mean"]
    return found


def _cells(estimates: pd.DataFrame, digits: int | None) -> dict[tuple[str, str], str]:
    if digits is None:
        sds = estimates["sd"][estimates["sd"].between(0, math.inf, inclusive="neither")]
        digits = max(0, 1 - math.floor(math.log10(sds.min()))) if len(sds) else 2
    form = f"z.{digits}f" if digits <= _MOST_DIGITS else ".2e"
    bounds = estimates[["mean", "lower", "upper"]].itertuples()
    return {key: f"{mean:{form}} [{lower:{form}}, {upper:{form}}]" for key, mean, lower, upper in bounds}


def _facts(fit: Fit) -> dict[tuple[str, str], str]:
    facts = {"Method": METHODS[fit.method], "Diagnostics": "ok" if fit.diagnostics.ok else "not ok"}
    if fit.is_regression:
        facts |= {"Family": fit_heading(fit)["Family"], "Rows": f"{fit.program.design.num_rows:,}"}
        terms = (term for term, _ in fit.program.groups if not term.is_latent)
        facts |= {f"Levels of {term.group}": f"{len(term.levels):,}" for term in terms}
    if fit.num_pooled > 1:
        facts["Data sets pooled"] = str(fit.num_pooled)
    return {(_MODEL, name): text for name, text in facts.items()}


def _rtf(text: str) -> str:
    """Beyond plain ASCII, each UTF-16 code unit is written as a signed number."""
    units = np.frombuffer(text.encode("utf-16-le", "surrogatepass"), "<i2").tolist()
    return "".join(chr(unit) if 32 <= unit < 127 and chr(unit) not in "\\{}" else rf"\u{unit} ?" for unit in units)


def _one_line(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", str(text))


def _markdown(text: str) -> str:
    # Entities for HTML's signs, since not every dialect lets a backslash escape them.
    return re.sub(r"([\\`*_\[\]|~$^])", r"\\\1", html.escape(text, quote=False))


def _latex(text: str) -> str:
    return text.translate(_LATEX)
