"""What a function may be given, and what is refused since its tensors could not be followed."""

import collections
import dataclasses
import functools
import json
import logging
import types

import numpy as np
import pytest

import spmd

MESH = spmd.ProcessMesh.of(dp=2)
X = np.arange(8.0).reshape(4, 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    w: object
    bias: object = None

    def __post_init__(self):
        assert self.w.ndim == 2


@dataclasses.dataclass
class Model:
    layers: list


def loss(model, x):
    return (x @ model.layers[0].w).sum()


def model_of(w):
    return Model([Layer(w)])


@pytest.mark.parametrize("planner", [spmd.plan, spmd.search])
def test_a_dataclass_is_planned_pinned_and_run_like_a_named_tuple(planner):
    pin = spmd.TensorSpec.parse("f64[2,2@dp]", MESH)

    def step(model, x):
        return model_of(model.layers[0].w - spmd.grad(loss)(model, x).layers[0].w)

    plan = planner(step, model_of(np.ones((2, 2))), X, outputs=model_of(pin))
    assert plan.outputs == model_of(pin)
    assert [entry["name"] for entry in plan.to_json()["inputs"]] == ["model.layers[0].w", "x"]
    np.testing.assert_array_equal(
        plan.run(model_of(np.eye(2)), X).layers[0].w.numpy(), [[-11, -12], [-16, -15]]
    )
    assert spmd.check(plan).ok and spmd.check(step, model_of(pin), X).ok
    exported = json.loads(json.dumps(spmd.export_layouts(plan, "jax")))
    assert exported["outputs"]["layers"][0]["w"]["partition_spec"] == [None, "dp"]
    with pytest.raises(spmd.SpmdError, match=r"args\[0\] must be a Model"):
        plan.run({"layers": []}, X)


class Slotted:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w

    def apply(self):
        return self.w


class Scaled(list):
    scale = 1


def with_extra(owner, **attributes):
    vars(owner).update(attributes)
    return owner


@pytest.mark.parametrize(
    "hide",
    [
        lambda w: types.SimpleNamespace(inner=types.SimpleNamespace(layers=[{"w": w}])),
        lambda w: collections.deque([w]),
        lambda w: types.MappingProxyType({"w": w}),
        lambda w: functools.partial(np.add, w),
        lambda w: [model_of(X), Model([Slotted(w).apply])],
        Slotted,
        lambda w: with_extra(Model([]), cached=w),
        lambda w: with_extra(Scaled(), scale=w),
        lambda w: {"w": w}.values(),
        lambda w: zip([w], "w", strict=True),
        lambda w: (each for each in [w]),
    ],
)
def test_an_object_that_hides_a_tensor_is_refused(hide):
    for attempt in (
        lambda: spmd.plan(lambda p, x: x, hide(X), X, mesh=MESH),
        lambda: spmd.plan(lambda p, x: x, hide(spmd.TensorSpec((2,))), X, mesh=MESH),
        lambda: spmd.check(lambda p, x: x, hide(spmd.shard_tensor(X, MESH)), X),
        lambda: spmd.grad(lambda p: 0.0)(hide(X)),
        lambda: spmd.vjp(hide, X),
    ):
        with pytest.raises(spmd.SpmdError, match="hides a tensor at"):
            attempt()


def test_a_file_of_arrays_is_refused(tmp_path):
    np.savez(tmp_path / "weights.npz", w=X)
    with np.load(tmp_path / "weights.npz") as file, pytest.raises(spmd.SpmdError, match=r"at p\['w'\]"):
        spmd.plan(lambda p, x: x * p["w"], file, X, mesh=MESH)


class Mirrored(dict):
    def __init__(self, w):
        super().__init__(w=w)
        self.__dict__ = self


class Frozen(dict):
    __getattr__ = dict.__getitem__

    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Single(tuple):
    def __new__(cls, w):
        return super().__new__(cls, [w])


@pytest.mark.parametrize(
    ("hold", "tripled"),
    [
        (lambda w: with_extra(Scaled([w]), scale=3), lambda p: p[0] * p.scale),
        (lambda w: collections.defaultdict(lambda: 3, w=w), lambda p: p["w"] * p["scale"]),
        (lambda w: collections.OrderedDict(w=w), lambda p: p.popitem(last=False)[1] * 3),
        (Mirrored, lambda p: p.w * 3),
        (lambda w: Frozen(w=w), lambda p: p.w * 3),
        (Single, lambda p: p[0] * 3),
    ],
)
def test_a_container_keeps_its_class_and_attributes(hold, tripled):
    gradient = spmd.grad(lambda p: tripled(p).sum())(hold(X))
    assert type(gradient) is type(hold(X))
    np.testing.assert_array_equal(tripled(gradient), np.full(X.shape, 9))
    plan = spmd.plan(tripled, hold(X), mesh=MESH)
    np.testing.assert_array_equal(plan.run(hold(X + 1)).numpy(), 3 * X + 3)


class Settings:
    rate = 1.0

    def __init__(self):
        self.inner, self.skipped, self.calls = types.SimpleNamespace(act=np.sin, betas=[0.9]), {1}, 0


@pytest.mark.parametrize(
    "change",
    [
        "s.rate = 0.5",
        "s.inner.act = np.cos",
        "s.inner.betas[0] = 0.5",
        "s.inner.betas.append(0.9)",
        "s.skipped ^= {1, 2}",
        "model.scale = 3",
        "numbers[0] = 2.0",
        "numbers[1] = -0.0",
        "numbers[0] = [2]",
        "numbers = None",
    ],
)
def test_a_run_is_refused_once_what_was_built_into_the_plan_has_changed(change):
    def scaled(s, model, numbers):
        s.calls += 1
        x = s.inner.act(model.layers[0].w * s.rate * model.scale) * sum(s.inner.betas) * max(s.skipped)
        return x, x * numbers[1], np.asarray(numbers[0])

    given = {"s": Settings(), "model": with_extra(model_of(X), scale=2), "numbers": [2, 0.0, float("nan")]}
    plan = spmd.plan(scaled, *given.values(), mesh=MESH)
    given["numbers"][2] = float("nan")
    assert spmd.check(plan).ok
    given["numbers"][2], given["model"].scale = "never read", 2.0
    np.testing.assert_allclose(plan.run(*given.values())[0].numpy(), np.sin(2 * X) * 0.9)
    exec(change, {"np": np}, given)
    with pytest.raises(spmd.SpmdError, match="when the plan was made"):
        plan.run(*given.values())


def test_a_named_tuple_with_its_fields_in_another_order_is_refused():
    planned, swapped = (collections.namedtuple("Pair", names) for names in ("u v", "v u"))
    plan = spmd.plan(lambda pair: pair.u, planned(X, X), mesh=MESH)
    np.testing.assert_array_equal(plan.run((X, -X)).numpy(), X)
    with pytest.raises(spmd.SpmdError, match="must have the fields"):
        plan.run(swapped(u=X, v=-X))


def test_objects_without_tensors_are_part_of_the_program():
    settings = types.SimpleNamespace(
        scale=np.sqrt(4), mesh=MESH, act=np.abs, log=logging.getLogger(), dtype=X.dtype
    )
    settings.rng, settings.itself = np.random.default_rng(0), settings
    plan = spmd.plan(lambda s, x: s.act(x) * s.scale, settings, X, mesh=MESH)
    np.testing.assert_array_equal(plan.run(settings, X).numpy(), 2 * X)


def library(name):
    """A module with that name, whose code takes only its own tensors."""
    module = types.ModuleType(name)
    source = "def relu(x): raise TypeError('no array')\nclass Module:\n def __call__(self, x): return x.dim()"
    exec(source, vars(module))
    return module


@pytest.mark.parametrize(
    ("name", "title", "way"), [("torch.nn", "PyTorch", "from_torch"), ("jax.numpy", "JAX", "from_onnx")]
)
def test_a_frameworks_code_gets_a_way_out(name, title, way):
    module = library(name)
    for function in (module.Module(), lambda x: module.relu(x)):
        for attempt in (functools.partial(spmd.plan, mesh=MESH), spmd.check, lambda f, x: spmd.grad(f)(x)):
            with pytest.raises(spmd.SpmdError, match=f"{title}.*spmd.{way}"):
                attempt(function, X)
    with pytest.raises(spmd.SpmdError, match=f"model is a model or a function of {title}"):
        spmd.plan(lambda model, x: model(x), module.Module(), X, mesh=MESH)


@pytest.mark.torch
def test_pytorchs_own_functions_get_a_way_out_and_its_parameters_are_data():
    import torch

    for function in (torch.relu, torch.nn.Linear(2, 2)):
        with pytest.raises(spmd.SpmdError, match="computes with PyTorch"):
            spmd.plan(function, X, mesh=MESH)
    assert spmd.shard_tensor(torch.ones(2, requires_grad=True), MESH).numpy().tolist() == [1, 1]


def test_jax_is_known_by_its_message_where_it_has_removed_its_frames():
    def transformed(x):
        raise TypeError(f"Argument {x} of type {type(x)} is not a valid JAX type")

    with pytest.raises(spmd.SpmdError, match="transformed computes with JAX"):
        spmd.plan(transformed, X, mesh=MESH)


def test_the_users_own_type_error_stays_what_it_is():
    with pytest.raises(TypeError, match="missing 1 required"):
        spmd.plan(lambda x: loss(x), X, mesh=MESH)


class WithUnit(np.ndarray):
    def __array_ufunc__(self, *args, **keywords):
        return NotImplemented


@pytest.mark.parametrize("array", [np.ma.masked_less(X, 1), X.view(np.matrix), X.view(WithUnit)], ids=type)
def test_arrays_that_mean_more_than_their_elements_are_refused(array):
    x = spmd.shard_tensor(X, MESH)
    for attempt in (
        lambda: x * array,
        lambda: array * x,
        lambda: np.concatenate([x, array]),
        lambda: np.where(x > 0, x, array),
        lambda: np.average(x, weights=array),
        lambda: np.full_like(x, array),
        lambda: spmd.shard_tensor(array, MESH),
        lambda: spmd.grad(np.sum)(array),
        lambda: spmd.plan(np.negative, array, mesh=MESH),
        lambda: spmd.plan(np.negative, x).run(array),
    ):
        with pytest.raises(spmd.SpmdError):
            attempt()
