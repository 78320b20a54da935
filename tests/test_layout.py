"""Imports point one way, and every public name is documented."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import jaxcca

PACKAGE = Path(jaxcca.__file__).parent
# A part may import itself and the parts before it.
ORDER = ["_core", "_runtime", "linalg", "_formulas", "stats", "retrieval", "_inputs", "data", "scenes", "linear"]
ORDER += ["losses", "metrics", "deep", "decode", "train", "_storage", "_fit", "_storage.models", "_storage.index"]
ORDER += ["caption", "words", "inference", "estimators", "plot", "cli"]
CORE = ["loss", "init_stats", "network", "outputs", "encode"]
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE or not path.name.startswith("__")]


def imports(source):
    """Dotted names. A string that names a package counts, since importlib can take it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "use absolute imports"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"jaxcca(\.\w*)+", str(node.value)):
            yield from [node.value] * (PACKAGE / node.value.split(".")[1]).is_dir()


def part_of(name):
    return max((part for part in ORDER if f"{name}.".startswith(f"jaxcca.{part}.")), key=len, default="cli")


def backward(module, source):
    """What a module imports from a later part. The top-level package imports everything, and so comes last."""
    ours = [name for name in imports(source) if name.split(".")[0] == "jaxcca"]
    return [name for name in ours if ORDER.index(part_of(name)) > ORDER.index(part_of(module))]


def test_imports_point_one_way():
    for path in FILES:
        module, source = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts), path.read_text("utf-8")
        assert not backward(module, source), module
        if part_of(module) in ("train", "_fit", "_storage"):
            concrete = r"jaxcca\.(linear|deep)\.(?!_|base|networks)"
            assert not [name for name in imports(source) if re.match(concrete, name)], f"{module} knows a model"


@pytest.mark.parametrize("source", ["from jaxcca import fit", "import jaxcca.deep.bcn", "load('jaxcca.linear')"])
def test_each_kind_of_import_is_seen(source):
    assert backward("jaxcca._core.model", source)


def test_the_top_level_holds_public_modules_only():
    assert {path.stem for path in PACKAGE.glob("[a-z]*.py")} <= set(jaxcca.__all__)


def public(module=jaxcca):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        elif callable(value):
            yield f"{module.__name__}.{name}", value
            # A model's other methods are those of DeepModel, or are how it speaks to fit.
            if inspect.isclass(value):
                names = CORE * (value is jaxcca.DeepModel) if hasattr(value, "many_views") else vars(value)
                methods = {own: getattr(value, own, None) for own in names if own[0] != "_"}
                for own, method in methods.items():
                    if inspect.isroutine(method) and method.__module__.startswith("jaxcca"):
                        yield f"{name}.{own}", method


def undocumented(value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        return [] if value.__doc__ else ["everything"]
    text = value.__doc__ or ""
    others = re.findall(r"settings of `(\w+)`", text)  # a model names the class whose settings it has
    inherited = {name for other in others for name in inspect.signature(getattr(jaxcca, other)).parameters}
    signature = inspect.signature(value)
    names = set(signature.parameters) - inherited - {"self", "parent", "name" if hasattr(value, "apply") else ""}
    lacking = [name for name in names if name[0] != "_" and not re.search(rf"^\s+{name}: ", text, re.MULTILINE)]
    gives = not inspect.isclass(value) and signature.return_annotation is not None
    return lacking + ["its result"] * (gives and "Returns:" not in text)


def test_every_public_name_documents_its_arguments_and_result():
    assert {name: lacking for name, value in public() if (lacking := undocumented(value))} == {}
