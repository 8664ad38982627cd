"""Reword the library's advice, which names Python arguments, for someone who has only the command's options."""

import re

_REWORDINGS = {
    r"priors=\{(['\"])(.+?)\1: '(.+?)'\}": r"--prior \1\2=\3\1",
    r"data2=\{'(.+?)': frame\}": r"--data2 \1=FILE",
    r"If its labels are in a column, make that the index": "Only its first column may hold labels",
    r"\b(nl|rescor)=True\b": r"--\1",
    r"\brescor=False\b": "--no-rescor",
    r"Convert it with pandas\.to_numeric\(.*?\)": "Correct those cells, pass --missing for each that means missing",
    r"Use pandas\.Categorical\(.*?\)": "Write ordered(NAME, levels = c('lowest', ..., 'highest')) in the formula",
    r"Run fit_nuts, and compare the two with compare_fits": "Use --method both, which compares it with NUTS",
    r"\bfit_(nuts|svi)\b": r"--method \1",
    r"\bin plots\.trace\b": "in the trace plots of --report",
    r"\b(Raise|Lower) (draws|warmup)\b": r"\1 --\2",
    r"\b(draws|warmup)=(?=\d)": r"--\1 ",
    r"\bchains=(\d+)": r"\1 chains",
    r"\b(target|max)_(accept|treedepth|steps)=": r"--\1-\2 ",
    r"\b(target|max)_(accept|treedepth|steps)\b(?!')": r"--\1-\2",
}


def with_options(message: str) -> str:
    """The message, with options in the place of arguments and pandas calls.

    >>> with_options("Raise max_treedepth, or set priors={'b': 'normal(0, 1)'}.")
    "Raise --max-treedepth, or set --prior 'b=normal(0, 1)'."
    """
    for pattern, wording in _REWORDINGS.items():
        message = re.sub(pattern, wording, message)
    return message
