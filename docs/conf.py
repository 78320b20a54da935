"""Sphinx's settings for `make docs`. The source folder is the repository, so that the pages' links hold in both."""

import importlib
import inspect
import re
from pathlib import Path

import jaxcca

project, release = "jaxcca", jaxcca.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["docs/**", "notebooks/*.ipynb", "CHANGELOG.md"]
exclude_patterns = [".*", "build"]
html_theme, html_title, html_show_copyright = "furo", "jaxcca", False
html_copy_source = False

myst_heading_anchors = 3
nb_execution_mode, nb_execution_timeout, nb_execution_raise_on_error = "cache", 900, True
nb_execution_in_temp, nb_merge_streams, nb_output_stderr = True, True, "remove"

default_role = "py:obj"  # a name in backticks links to its entry, if it has one
autodoc_typehints, autodoc_member_order, autodoc_inherit_docstrings = "none", "bysource", True
autodoc_preserve_defaults, napoleon_use_ivar, toc_object_entries_show_parents = True, True, "hide"

REFERENCE = Path(__file__).with_name("reference")
FOR_SUBCLASSES = "loss, init_stats, network, outputs, encode, published"


def entry(name: str, value: object) -> str:
    if not inspect.isclass(value):
        return f".. autofunction:: {name}\n"
    if hasattr(value, "many_views"):  # a model's other methods are how it speaks to `fit`
        members = FOR_SUBCLASSES if value is jaxcca.DeepModel else "published" * ("published" in vars(value))
    else:
        routines = (key for key, member in vars(value).items() if key[0] != "_" or key == "__call__")
        members = ", ".join(key for key in routines if is_documented(inspect.getattr_static(value, key)))
    return f".. autoclass:: {name}\n" + f"   :members: {members}\n" * bool(members)


def is_documented(member: object) -> bool:
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    return inspect.isfunction(function) and function.__module__.startswith("jaxcca") and bool(function.__doc__)


def place(name: str, value: object) -> tuple:
    """`fit` first, then functions, other classes, models in closed form and deep models."""
    is_deep = hasattr(value, "init_params")
    return name != "fit", inspect.isclass(value), hasattr(value, "many_views"), is_deep, name != "DeepModel", name


def write_reference(_: object) -> None:
    """A page for each public module, from its `__all__`."""
    REFERENCE.mkdir(exist_ok=True)
    modules = [name for name in jaxcca.__all__ if inspect.ismodule(getattr(jaxcca, name))]
    for name in ("jaxcca", *(f"jaxcca.{name}" for name in modules)):
        module = importlib.import_module(name)
        values = {key: getattr(module, key) for key in module.__all__}
        keys = sorted((key for key in values if callable(values[key])), key=lambda key: place(key, values[key]))
        entries = [entry(key, values[key]) for key in keys]
        title = f"{name}\n{'=' * len(name)}\n\n.. automodule:: {name}\n"
        (REFERENCE / f"{name}.rst").write_text("\n".join([title, *entries]), encoding="utf-8")


def as_plain_text(app: object, what: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """In a formula such as |F - G|², the bars are no markup."""
    for number, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            parts = re.split("(`[^`]*`)", line)
            lines[number] = "".join(part if part[:1] == "`" else part.replace("|", r"\|") for part in parts)


def without_private(app, what, name, value, options, signature: str | None, returned: str | None) -> tuple:
    """Every model has a field `_kind`, and every Flax module a `parent`."""
    return signature and re.sub(r", (_kind|parent)=<[^>]*>", "", signature), returned


def write_front_page(app, error: Exception | None) -> None:
    Path(app.outdir, "index.html").write_text('<meta http-equiv="refresh" content="0; url=docs/index.html">')


def setup(app) -> None:
    app.connect("builder-inited", write_reference)
    app.connect("autodoc-process-docstring", as_plain_text)
    app.connect("autodoc-process-signature", without_private)
    app.connect("build-finished", write_front_page)
