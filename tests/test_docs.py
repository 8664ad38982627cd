"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import torchbayes as tb

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each is padded to its line in the page, so that a traceback points there."""
    text = page.read_text(encoding="utf-8")
    blocks = (block for block in FENCE.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def public_names():
    """By the name that the reference uses: the object, or None for an attribute."""
    found = {name: getattr(tb, name) for name in tb.__all__}
    for prefix, module in {"plots": tb.plots, "datasets": tb.datasets}.items():
        found |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    for prefix, owner in {"fit": tb.Fit, "model": tb.Regression}.items():
        for name in filter(lambda name: name[0] != "_", [*dir(owner), *inspect.get_annotations(owner)]):
            is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
            found[f"{owner.__name__ if is_static else prefix}.{name}"] = getattr(owner, name, None)
    return found


def parameter_list(function):
    """As the reference spells it: without `self`, annotations or `**options`."""
    kept = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and each.kind is not each.VAR_KEYWORD
    ]
    return str(inspect.Signature(kept)).replace("'", '"')


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
        plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_reference_has_every_public_name_with_its_options():
    reference, missing = prose(ROOT / "docs" / "api.md"), []
    for name, value in public_names().items():
        is_model = inspect.isclass(value) and hasattr(value, "fit_nuts")
        entry = name + parameter_list(value) if inspect.isfunction(value) or is_model else name
        if not re.search(rf"`(tb\.)?{re.escape(entry)}[`.]", reference):
            missing.append(entry)
    assert not missing
