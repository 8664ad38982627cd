"""The commands' options, and the checks on them that need no data."""

import argparse
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from torchbayes.errors import InputError

READER_OPTIONS = ("encoding", "separator", "decimal", "header_row", "missing", "sheet", "table")
NUTS_OPTIONS = ("warmup", "target_accept", "max_treedepth")
SVI_OPTIONS = ("max_steps",)
_KEY_AND_PRIOR = re.compile(r"(.*)=(\s*\w+\s*\([^()]*\)[^=()]*)")
_RESPONSE_AND_FAMILY = re.compile(r"(.*)=(\s*[\w.]*\s*(?:\([^()]*\))?\s*)")
_EXAMPLE = """example:
  torchbayes fit study.csv "rt ~ dose + (dose | subject)" --family lognormal \\
      --prior "b=normal(0, 1)" --method both --report study.html"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See `{self.prog} --help`.\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """`priors`, `family` and `link` become what `Regression` takes. A bad output path is refused before the fit."""
    options = _parser().parse_args(argv)
    taken: dict[str, Path] = {}
    if options.command == "fit":
        options.priors, taken = _priors(options.priors), {"the data file": options.file}
        options.family, options.link = _family(options.family), _link(options.link)
        options.data2 = _matrices(options.data2)
        taken |= {f"the file of the matrix {name}": path for name, path in options.data2.items()}
        for method, names in {"nuts": NUTS_OPTIONS, "svi": SVI_OPTIONS}.items():
            for name in names:
                if options.method not in (method, "both") and getattr(options, name) is not None:
                    flag = f"--{name.replace('_', '-')}"
                    raise InputError(f"{flag} is for {method.upper()}. Leave it out, or use --method {method}.")
    for flag in ("save", "report"):
        if (path := getattr(options, flag, None)) is not None:
            _check_output(f"--{flag}", path, taken)
            taken[f"the path of --{flag}"] = path
    return options


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torchbayes", description="brms-style Bayesian regression, by NUTS and by SVI.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{demo,fit}")

    about = "Fit a mixed model to simulated data by SVI and by NUTS, and compare the two."
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument(
        "--report", type=_path, default="torchbayes-demo.html", metavar="PATH", help="default: %(default)s"
    )

    about = "Fit a regression to a text table, a workbook, or a Parquet, SPSS, Stata or R data file."
    fit = commands.add_parser(
        "fit",
        help=about,
        description=about,
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = fit.add_argument
    add("file", type=_path, metavar="FILE")
    add(
        "formulas",
        nargs="+",
        metavar="FORMULA",
        help="in quotes; more are for other responses or parameters, as 'sigma ~ x'",
    )
    add("--family", action="append", default=[], metavar="F", help="by default gaussian; or y=F for each response")
    add("--link", action="append", default=[], metavar="L", help="such as log; repeat it for others, as zi=identity")
    add("--prior", action="append", default=[], dest="priors", metavar="KEY=VALUE", help="once for each prior")
    add("--data2", action="append", default=[], metavar="NAME=FILE", help="a matrix that gr(cov = ) or car() names")
    add("--nl", action="store_true", help="the first formula is non-linear; its parameters' formulas follow")
    add("--rescor", action=argparse.BooleanOptionalAction, help="whether several responses' residuals correlate")
    add("--method", choices=["nuts", "svi", "both"], default="nuts", help="both compares them (default: nuts)")
    add("--seed", type=int, metavar="N", help="makes the draws repeatable")
    add("--save", type=_path, metavar="PATH", help="write the fit (of both, the NUTS one) for torchbayes.load")
    add("--report", type=_path, metavar="PATH", help="write an HTML report")

    add = fit.add_argument_group("sampling, where a warning asks for more").add_argument
    add("--draws", type=int, metavar="N", help="for each NUTS chain (default: 1000), or from SVI (4000)")
    add("--warmup", type=int, metavar="N", help="iterations for each NUTS chain")
    add("--target-accept", type=float, metavar="P", help="NUTS's acceptance rate")
    add("--max-treedepth", type=int, metavar="N", help="NUTS's deepest tree (default: 10)")
    add("--max-steps", type=int, metavar="N", help="the most steps that SVI may take")

    add = fit.add_argument_group("reading, where the file is ambiguous").add_argument
    add("--encoding", metavar="NAME", help="where it is not UTF-8, UTF-16 or Windows-1252")
    add("--separator", metavar="S", help="',', ';', '|', tab or space")
    add("--decimal", metavar="MARK", help="'.' or ','")
    add("--header-row", type=int, metavar="N", help="the row of column names, counted from 1; 0 for none")
    add("--missing", action="append", metavar="MARK", help="a further mark of a missing value; once for each")
    add("--sheet", metavar="NAME", help="in a workbook with several")
    add("--table", metavar="NAME", help="in an R file with several data frames")
    return parser


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _by_key(flag: str, form: str, pairs: list[tuple[str, str, str]]) -> dict[str, str]:
    """From each (key, value, text as it was given)."""
    found = {}
    for key, value, text in pairs:
        if not (key := key.strip()) or not value.strip():
            raise InputError(f"{flag} takes {form}, not {text!r}.")
        if key in found:
            raise InputError(f"{flag} sets {key!r} twice. Keep one of them.")
        found[key] = value.strip()
    return found


def _priors(given: list[str]) -> dict[str, str]:
    """A key can hold "=", as `b_I(x == 1)TRUE` does, and so can a prior, as `horseshoe(df = 3)` does."""
    parts = [
        found.groups() if (found := _KEY_AND_PRIOR.fullmatch(text)) else text.rpartition("=")[::2] for text in given
    ]
    pairs = [(key, value, text) for (key, value), text in zip(parts, given, strict=True)]
    return _by_key("--prior", "KEY=VALUE, such as --prior 'b=normal(0, 1)'", pairs)


def _family(given: list[str]) -> str | dict[str, str]:
    """One for all responses, or one for each. An "=" within the brackets of `mixture(...)` names no response."""
    named = [(found[1], found[2], text) for text in given if (found := _RESPONSE_AND_FAMILY.fullmatch(text))]
    if len(given) > 1 and len(named) < len(given):
        raise InputError("Give --family once, or once for each response, as in --family y1=gaussian.")
    return _by_key("--family", "FAMILY or RESPONSE=FAMILY", named) or (given[0] if given else "gaussian")


def _link(given: list[str]) -> str | dict[str, str] | None:
    """A plain link is that of `mu`. Alone it stays plain, and beside others it joins them in a dict."""
    form = "LINK or PARAMETER=LINK, such as log or zi=identity"
    links = _by_key("--link", form, [(*_split(text if "=" in text else f"mu={text}"), text) for text in given])
    return links if any("=" in text for text in given) else links.get("mu")


def _matrices(given: list[str]) -> dict[str, Path]:
    paths = _by_key("--data2", "NAME=FILE, such as A=pedigree.csv", [(*_split(text), text) for text in given])
    return {name: _path(path) for name, path in paths.items()}


def _split(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    return key, value


def _check_output(flag: str, path: Path, taken: dict[str, Path]) -> None:
    try:
        for role, other in taken.items():
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise InputError(f"{flag} {path} is also {role}, which it would overwrite. Choose another path.")
        if path.exists():
            path.open("ab").close()
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give {flag} another path.") from error
