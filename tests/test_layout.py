"""Imports point one way, shared code knows little of a model, and every public name is documented."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest

import jaxcca
from jaxcca._core.model import settings
from jaxcca.deep.partial_noi import PartialNOI
from jaxcca.deep.regression import ExactRegression
from jaxcca.fitting.zoo import registry
from jaxcca.linear._base import JointModel

PACKAGE = Path(jaxcca.__file__).parent
# A part may import the parts in its own tier and in those before it.
TIERS = [
    ["_core"],
    ["linalg"],
    ["stats"],
    ["retrieval", "encoders"],
    ["data"],
    ["scenes", "transforms"],
    ["confounds", "transforms.given"],
    ["linear"],
    ["losses", "metrics"],
    ["deep"],
    ["selection", "decode"],
    ["train"],
    ["fitting", "inference", "storage", "train.sweep", "confounds.adjusting"],
    ["caption", "words", "estimators", "plot"],
    ["cli"],
]
TIER = {part: number for number, parts in enumerate(TIERS) for part in parts}
CORE = ["loss", "init_stats", "network", "outputs", "encode"]
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE or not path.name.startswith("__")]


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


SOURCES = {module_of(path): path.read_text("utf-8") for path in FILES}
SHARED = {name: ast.parse(source) for name, source in SOURCES.items() if name.split(".")[1] not in ("linear", "deep")}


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
    return max((part for part in TIER if f"{name}.".startswith(f"jaxcca.{part}.")), key=len, default="cli")


def backward(module, source):
    """What a module imports from a later part. The top-level package imports everything, and so comes last."""
    ours = [name for name in imports(source) if name.split(".")[0] == "jaxcca"]
    return [name for name in ours if TIER[part_of(name)] > TIER[part_of(module)]]


def test_imports_point_one_way():
    for module, source in SOURCES.items():
        assert not backward(module, source), module
        if part_of(module) in ("train", "fitting", "storage"):
            concrete = r"jaxcca\.(linear|deep)\.(?!_|base|invariant)"
            assert not [name for name in imports(source) if re.match(concrete, name)], f"{module} knows a model"


@pytest.mark.parametrize("source", ["from jaxcca import fit", "import jaxcca.deep.bcn", "load('jaxcca.linear')"])
def test_each_kind_of_import_is_seen(source):
    assert backward("jaxcca._core.model", source)


def test_no_file_imports_itself_through_others():
    """Imports inside functions count, and so do those for a type checker."""

    def file_of(name):
        return next((file for file in (name, name.rpartition(".")[0]) if file in SOURCES), None)

    graph = {module: set(filter(None, map(file_of, imports(source)))) for module, source in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def is_model(node):
    return re.search(r"(^|\.|_)(model|candidate|closed_form)$", ast.unparse(node))


def attributes(trees):
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


@pytest.mark.parametrize("kind", [jaxcca.DeepModel, JointModel])
def test_shared_code_calls_at_most_twelve_members_of_a_model(kind):
    classes = [entry.cls for entry in registry().values() if issubclass(entry.cls, kind)]
    members = {name for cls in classes for name in set(dir(cls)) - set(settings(cls(1)))} - {"replace"}
    trees = [tree for name, tree in SHARED.items() if name != "jaxcca.cli.throughput"]  # that defines a model
    called = {node.attr for node in attributes(trees) if is_model(node.value)} & members
    assert 5 < len({name for name in called if not name.startswith("__")}) <= 12, called


def test_shared_code_probes_no_model():
    calls = [node for tree in SHARED.values() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    probed = [call.args[0] for call in calls if ast.unparse(call.func) in ("hasattr", "getattr")]
    assert probed
    assert not [ast.unparse(node) for node in probed if is_model(node)]


def test_only_fitted_touches_its_private_members():
    private = {name for name in dir(jaxcca.Fitted) if re.match("_[a-z]", name) and "flax" not in name}
    used = [node for node in attributes(map(ast.parse, SOURCES.values())) if node.attr in private]
    assert {ast.unparse(node.value) for node in used} == {"self"}


def test_algorithm_one_fits_on_a_screen_and_has_no_branch():
    source = "".join(map(inspect.getsource, (PartialNOI.loss, ExactRegression.update)))
    assert len(source.splitlines()) <= 40
    assert not re.search(r"\b(if|variant)\b", source)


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
    text = (value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)) or ""  # a method may inherit it
    others = re.findall(r"settings of `(\w+)`", text)  # a model names the class whose settings it has
    inherited = {name for other in others for name in inspect.signature(getattr(jaxcca, other)).parameters}
    signature = inspect.signature(value)
    names = set(signature.parameters) - inherited - {"self", "parent", "name" if hasattr(value, "apply") else ""}
    lacking = [name for name in names if name[0] != "_" and not re.search(rf"^\s+{name}: ", text, re.MULTILINE)]
    gives = not inspect.isclass(value) and signature.return_annotation is not None
    return lacking + ["its result"] * (gives and "Returns:" not in text)


def test_every_public_name_documents_its_arguments_and_result():
    assert {name: lacking for name, value in public() if (lacking := undocumented(value))} == {}
