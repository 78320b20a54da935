"""The encoding of trees, and of training states in it."""

import json
from collections import Counter

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jaxcca
from jaxcca.fitting.zoo import registry
from jaxcca.storage import trees
from jaxcca.train.step import Info
from tests.saved import saved

pytestmark = pytest.mark.tiny

CLASSES = [optax.EmptyState, optax.TraceState]
TREE = {"a": [np.ones(2), None], "b": {3: optax.TraceState((np.arange(3),)), 4: optax.EmptyState()}, "c": {}}


def test_a_tree_comes_back_from_its_json_or_from_a_template():
    arrays = {}
    node = json.loads(json.dumps(trees.pack(TREE, "tree", arrays, CLASSES)))
    assert arrays.keys() == trees.named_arrays(TREE, "tree").keys() == {"tree/a/0", "tree/b/3/trace/0"}
    for restored in (trees.unpack(node, arrays, CLASSES), trees.fill(TREE, "tree", arrays)):
        jax.tree.map(assert_array_equal, restored, TREE)
    assert trees.differences(TREE | {"a": [np.ones(3)]}, "tree", arrays) == ["tree/a/0"]


def test_only_a_listed_class_is_written_or_built():
    with pytest.raises(jaxcca.InputError, match="code is never stored"):
        trees.pack(TREE, "tree", {})
    with pytest.raises(KeyError):
        trees.unpack({"class": "Popen", "fields": {}}, {})


def test_a_saved_state_does_not_say_where_a_class_is_kept(tmp_path):
    state = jaxcca.load(saved("v3/state"))
    jaxcca.save(tmp_path, state)
    text = (tmp_path / "state.json").read_text()
    assert "jaxcca." not in text
    assert "optax." not in text
    assert jax.tree.structure(jaxcca.load(tmp_path)) == jax.tree.structure(state)


def test_a_released_state_fills_a_template():
    state = jaxcca.load(saved("v3/state"))
    assert_array_equal(jaxcca.load(saved("v3/state"), state).stats.f.mean, state.stats.f.mean)


def test_each_class_that_a_state_may_hold_has_a_name_of_its_own():
    registry()
    classes = [cls for cls in tuple.__subclasses__() if cls.__module__.startswith(("jaxcca.", "optax."))]
    counts = Counter(cls.__name__ for cls in classes)
    in_states = ("jaxcca.deep", "jaxcca.train.optimizer", "jaxcca.train.step", "jaxcca.stats", "optax")
    held = [cls for cls in classes if cls.__module__.startswith(in_states) and cls is not Info]  # a step's other result
    assert not [cls for cls in held if counts[cls.__name__] > 1]


def test_a_state_that_cannot_be_saved_says_why(tmp_path):
    state = jaxcca.load(saved("v3/state"))
    with pytest.raises(jaxcca.InputError, match="outside jit"):
        jax.eval_shape(lambda traced: jaxcca.save(tmp_path, traced), state)
    with pytest.raises(jaxcca.InputError, match="same path"):
        jaxcca.save(tmp_path, state._replace(stats={"a/b": 1, "a": {"b": 2}}))
