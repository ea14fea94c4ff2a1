"""Examples in the README, the docs and the docstrings run, and relative links resolve."""

import doctest
import inspect
import re
import shlex
import shutil
from pathlib import Path

import matplotlib
import pytest

import rankgam
from rankgam.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_command(command_line):
    """Run `command_line` in this process and return its exit code."""
    try:
        return main(shlex.split(command_line)[1:])
    except SystemExit as error:
        return error.code


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text())],
    ids=lambda page: page.name,
)
@pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning", "ignore:.*non-interactive")
def test_page_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"rankgam": rankgam}
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
        for line in re.findall(r"^rankgam .*", code, re.MULTILINE):
            assert run_command(line) == 0


def get_public_members():
    """Return the public functions, classes and methods, keyed by name."""
    members = {name: getattr(rankgam, name) for name in [*rankgam.__all__, "RankGAMRegressor"]}
    members |= {name: getattr(rankgam.Model, name) for name in dir(rankgam.Model) if name[0] != "_"}
    return members | {
        f"estimator {name}": getattr(rankgam.RankGAMRegressor, name) for name in ("fit", "predict")
    }


@pytest.mark.parametrize("name", get_public_members())
def test_docstring_documents_all_parameters_and_passes_doctest(
    name, cars, cars_model, tmp_path, monkeypatch
):
    matplotlib.use("Agg")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    member = get_public_members()[name]
    docstring = inspect.getdoc(member)
    if callable(member) and not (isinstance(member, type) and issubclass(member, Exception)):
        documented = re.findall(r"^(\w[\w, ]*) : ", docstring, re.MULTILINE)
        assert set(inspect.signature(member).parameters) - {"self"} <= set(
            ", ".join(documented).split(", ")
        )
    namespace = {"rankgam": rankgam, "cars": cars, "model": cars_model}
    failure_count, example_count = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
    )
    assert example_count
    assert not failure_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
