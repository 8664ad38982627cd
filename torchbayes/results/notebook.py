"""Models and fits as HTML, for notebooks and reports. Every piece of text is escaped here."""

from collections.abc import Mapping
from html import escape

import pandas as pd

from torchbayes.model import Program
from torchbayes.model.description import equations_text, heading, prior_table
from torchbayes.results.display import fit_heading, formatted, sections
from torchbayes.results.record import FitRecord

_LEFT = 'style="text-align: left"'


def model_html(program: Program) -> str:
    equations = f"<pre>{escape(equations_text(program))}</pre>"
    return _block(labelled_html(heading(program)), equations, table_html({"Priors": prior_table(program)}))


def fit_html(fit: FitRecord) -> str:
    problems = (f"<p><strong>Problem:</strong> {escape(each)}</p>" for each in fit.diagnostics.problems)
    return _block(labelled_html(fit_heading(fit)), summary_html(fit), *problems)


def summary_html(fit: FitRecord) -> str:
    return table_html({title: formatted(table) for title, table in sections(fit).items()})


def labelled_html(lines: Mapping[str, str]) -> str:
    rows = (
        f"<tr><th {_LEFT}>{escape(label)}</th><td {_LEFT}>{escape(text)}</td></tr>" for label, text in lines.items()
    )
    return f'<table class="labelled">{"".join(rows)}</table>'


def table_html(parts: Mapping[str, pd.DataFrame]) -> str:
    """One table, so that the columns line up, with a row of headings above each part."""
    rows = []
    for title, part in parts.items():
        headings = "".join(f'<th scope="col">{escape(str(name))}</th>' for name in part.columns)
        rows.append(f'<tr class="part"><th scope="col" {_LEFT}>{escape(title)}</th>{headings}</tr>')
        for name, *values in part.itertuples():
            cells = "".join(f"<td>{escape(str(value))}</td>" for value in values)
            rows.append(f"<tr><td {_LEFT}>{escape(str(name))}</td>{cells}</tr>")
    return "<table>{}</table>".format("\n".join(rows))


def _block(*parts: str) -> str:
    # The classes keep MathJax, in its versions 2 and 3, from reading `$x$` as mathematics.
    return '<div class="tex2jax_ignore mathjax_ignore">{}</div>'.format("\n".join(parts))
