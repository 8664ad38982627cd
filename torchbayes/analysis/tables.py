"""Models side by side, for a terminal, a page or a paper."""

import html
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from torchbayes.analysis.checks import check_fit, check_named
from torchbayes.analysis.result import METHODS, Result
from torchbayes.results import Fit
from torchbayes.results.display import fit_heading, format_estimate, sections

_MODEL = "Model"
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

    def __str__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def _header(self, escape: Callable[[str], str]) -> list[str]:
        return ["", *(escape(_one_line(name)) for name in self.frame.columns)]

    def _rows(self, escape: Callable[[str], str]) -> Iterator[tuple[str, list[str]]]:
        """A section's title with no cells, or no title and a row's cells."""
        for title, section in self.frame.groupby(level="section", sort=False):
            yield escape(_one_line(title)), []
            for row in section.droplevel("section").itertuples():
                yield "", [escape(_one_line(cell)) for cell in row]


def table(fits: Mapping[str, Fit], *, prob: float = 0.95) -> Table:
    """Each model's means and equal-tailed intervals, in a column of its own.

    Print the result, or call its `to_markdown`, `to_html` or `to_latex`.
    """
    check_named("table", fits)
    for name, fit in fits.items():
        check_fit(repr(name), fit)
    columns = [_cells(fit, prob) for fit in fits.values()]
    keys = sorted(dict.fromkeys(key for column in columns for key in column), key=lambda key: _place(key[0]))
    frame = pd.DataFrame(
        [[column.get(key, "") for column in columns] for key in keys],
        pd.MultiIndex.from_tuples(keys, names=["section", "parameter"]),
        [str(name) for name in fits],
    )
    return Table(frame, f"Mean [{100 * prob:g}% interval]")


def _place(title: str) -> tuple[int, str]:
    """A special term names its own section, which comes after the population-level effects."""
    places = {"Population": 0, "Group": 2, "Family": 3, "Parameters": 4, _MODEL: 5}
    return places.get(re.split("[ -]", title)[0], 1), title


def _cells(fit: Fit, prob: float) -> dict[tuple[str, str], str]:
    summary, cells = fit.summary(prob=prob), {}
    for title, section in sections(fit).items():
        # Models can differ in a group's number of levels, so that moves out of the title.
        shared_title = re.sub(r" \([\d,]+ levels\)$", "", title)
        for name, row in summary.loc[section.index].iterrows():
            mean, lower, upper = (format_estimate(row[each], row["sd"]) for each in ("mean", "lower", "upper"))
            cells[shared_title, name] = f"{mean} [{lower}, {upper}]"
    facts = {}
    if fit.is_regression:
        facts = {"Family": fit_heading(fit)["Family"], "Rows": f"{fit.program.design.num_rows:,}"}
        facts |= {f"Levels of {term.group}": f"{len(term.levels):,}" for term, _ in fit.program.groups}
    facts = {"Method": METHODS[fit.method], "Diagnostics": "ok" if fit.diagnostics.ok else "not ok"} | facts
    return cells | {(_MODEL, name): text for name, text in facts.items()}


def _one_line(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", str(text))


def _markdown(text: str) -> str:
    # Entities for HTML's signs, since not every dialect lets a backslash escape them.
    return re.sub(r"([\\`*_\[\]|~$^])", r"\\\1", html.escape(text, quote=False))


def _latex(text: str) -> str:
    return text.translate(_LATEX)
