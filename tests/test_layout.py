"""Imports point one way, and the public names exist."""

import ast
from pathlib import Path

import pytest

import jaxcca

PACKAGE = Path(jaxcca.__file__).parent
# A part may import itself and the parts before it.
ORDER = ["errors", "memory", "devices", "compiling", "blocks", "linalg", "stats", "krylov", "retrieval", "metrics"]
ORDER += ["kernel", "affine", "multivariate", "scatter", "front", "protocol", "data", "scenes", "linear", "deep"]
ORDER += ["decode", "train", "caption", "words", "inference", "estimators", "plot", "throughput", "cli"]
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE or not path.name.startswith("__")]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "use absolute imports"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_one_way(path):
    part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for package, *names in imports(path):
        if package != "jaxcca" or part == "cli":
            continue
        assert names, "the top-level package imports everything"
        assert ORDER.index(names[0]) <= ORDER.index(part)
        if part == "train" and names[0] in ("linear", "deep"):
            assert names[1] in ("dense", "joint"), "training knows no concrete model"


def test_public_names_resolve():
    assert all(getattr(jaxcca, name) is not None for name in jaxcca.__all__)
    assert not hasattr(jaxcca, "nothing")
