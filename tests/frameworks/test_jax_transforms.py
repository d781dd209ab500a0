"""Ops under JAX's transformations, each against the same transformation of plain JAX ops."""

import gc
import logging
import weakref

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import opkiln
from framework_cases import assert_matches
from opkiln import lang as kl
from opkiln import ops

jax.config.update("jax_num_cpu_devices", 4)


def rms_norm(x, weight, eps=1e-6):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight


def normal(*shape):
    return jax.device_put(np.random.default_rng(len(shape)).normal(size=shape).astype("float32"))


def loss_of(function):
    return lambda *arrays: jnp.sin(function(*arrays)).sum()


def gradients(function):
    return jax.grad(loss_of(function), (0, 1))


def assert_trees_match(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_matches(found, wanted, "float32")


def assert_same_as_jax(transform, *arrays, kernels):
    compiled = jax.jit(transform(ops.rms_norm)).lower(*arrays).compile()
    assert compiled.as_text().count('custom_call_target="opkiln"') == kernels
    assert_trees_match(compiled(*arrays), jax.jit(transform(rms_norm))(*arrays))


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda carry, row: (f(carry + row, w), None), x[0], x)[0]


def crossed(f):
    """The weights vary along the outer axis, and the data along the inner one."""
    return lambda x, w: jax.vmap(jax.vmap(f, (1, None)), (None, 0), 2)(x, jnp.stack([w, 1 - w]))


def on_a_row(transform):
    return lambda f: lambda x, w: transform(f)(x[0, 0], w)


TRANSFORMS = {  # with the number of kernel calls: a batch is one, and a loop has no more than its body
    "value and grad": (lambda f: jax.value_and_grad(loss_of(f), 1), 2),
    "grad of nested vmap": (lambda f: gradients(crossed(f)), 2),
    "per-example grad": (lambda f: jax.vmap(gradients(jax.jit(f)), (1, None)), 2),
    "jacrev": (on_a_row(lambda f: jax.jacrev(f, (0, 1))), 2),
    "scan": (lambda f: gradients(scanned(f)), 2),
    "cond": (lambda f: gradients(lambda x, w: jax.lax.cond(w @ w > 0, f, jnp.multiply, x, w)), 2),
    "checkpoint": (lambda f: jax.value_and_grad(loss_of(jax.checkpoint(f))), 2),
    "jvp": (lambda f: lambda x, w: jax.jvp(f, (x, w), (x * x, -w)), 1),
    "hessian": (on_a_row(lambda f: jax.hessian(loss_of(f), (0, 1))), 1),
    "grad of grad": (lambda f: gradients(lambda x, w: gradients(f)(x, w)[0] / 8), 2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_match_jax(name):
    transform, kernels = TRANSFORMS[name]
    assert_same_as_jax(transform, normal(4, 3, 10), normal(10), kernels=kernels)


def test_an_empty_batch():
    assert jax.vmap(ops.rms_norm, (0, None))(normal(0, 10), normal(10)).shape == (0, 10)


def test_only_the_wanted_gradients_are_computed():
    program = jax.make_jaxpr(jax.grad(loss_of(ops.rms_norm), 1))(normal(3, 10), normal(10))
    [backward] = [each for each in program.eqns if "rms_norm_backward" in str(each.params)]
    assert [each.aval.shape for each in backward.outvars] == [(10,)]


def test_a_branch_not_taken_or_an_unused_result_adds_no_nan():
    @opkiln.op(standard=[{"x": kl.float32}])
    def roots(x: kl.Tensor):
        return kl.where(x > 0, kl.sqrt(x), 0), kl.sqrt(x)

    x = jnp.array([-1.0, 4.0])
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert jax.jit(jacobian(lambda x: roots(x)[0]))(x).tolist() == [[0, 0], [0, 0.25]]


def test_a_cotangent_of_another_dtype_is_converted():
    """JAX lets a custom_vjp return one."""
    coarse = jax.custom_vjp(lambda y: y)
    coarse.defvjp(lambda y: (y, None), lambda _, cotangent: (jnp.ones_like(cotangent, "bfloat16"),))
    x, weight = normal(3, 10), normal(10)
    found = jax.jit(jax.grad(lambda x: coarse(ops.rms_norm(x, weight)).sum()))(x)
    assert_matches(found, jax.jit(jax.grad(lambda x: rms_norm(x, weight).sum()))(x), "float32")


def test_the_linear_loss_keeps_no_logits():
    target = jnp.zeros(8, "int32")
    _, pull = jax.eval_shape(
        lambda *arrays: jax.vjp(lambda *both: ops.linear_cross_entropy(*both, target, chunk_size=4), *arrays),
        normal(8, 6),
        normal(50, 6),
    )
    assert {each.shape for each in jax.tree.leaves(pull) if 50 in each.shape} == {(50, 6)}


def test_the_linear_loss_sums_a_16_bit_weights_gradient_in_float32():
    hidden, weight, target = normal(64, 6).astype("bfloat16"), normal(5, 6).astype("bfloat16"), jnp.zeros(64, "int32")
    exact = jax.grad(lambda weight: -jax.nn.log_softmax(hidden @ weight.T)[:, 0].mean())(weight.astype("float32"))
    whole, chunked = (
        jnp.linalg.norm(jax.grad(ops.linear_cross_entropy, 1)(hidden, weight, target, chunk_size=size) - exact)
        for size in (64, 2)
    )
    assert chunked < 1.5 * whole


def test_a_donated_buffer_is_not_overwritten_while_it_is_read():
    x, weight = normal(4, 3, 10), normal(10)
    expected = jax.block_until_ready(jax.jit(gradients(ops.rms_norm))(x, weight))
    given = jnp.copy(x)
    assert_trees_match(jax.jit(gradients(ops.rms_norm), donate_argnums=0)(given, weight), expected)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        ops.rms_norm(given, weight)


def test_eager_calls_neither_compile_again_nor_keep_arrays(caplog):
    weight = normal(10)

    def step(eps):
        x = normal(4, 3, 10)
        function = jax.vmap(lambda x, weight: ops.rms_norm(x, weight, eps), (0, None))
        found = ops.rms_norm(x, weight, eps), jax.vjp(function, x, weight)[1](x)[0]
        return jax.block_until_ready(found), weakref.ref(x)

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        step(0.125)
        assert "Compiling" in caplog.text
        caplog.clear()
        found, used = step(0.5)
        assert "Compiling" not in caplog.text
    gc.collect()
    assert used() is None
    expected = jax.jit(lambda x: (rms_norm(x, weight, 0.5), jax.vjp(rms_norm, x, weight, 0.5)[1](x)[0]))
    assert_trees_match(found, expected(normal(4, 3, 10)))


@pytest.fixture(scope="module")
def on_one_device():
    return jax.jit(gradients(rms_norm))(normal(4, 3, 10), normal(10))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays(kind, on_one_device):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(kind, kind))
    x = jax.device_put(normal(4, 3, 10), NamedSharding(mesh, P("rows", None, "columns")))
    weight = jax.device_put(normal(10), NamedSharding(mesh, P("columns")))
    assert_matches(ops.rms_norm(x, weight), ops.rms_norm(np.asarray(x), np.asarray(weight)), "float32")
    with jax.set_mesh(mesh):
        assert_trees_match(jax.jit(gradients(ops.rms_norm))(x, weight), on_one_device)
        assert_trees_match(jax.jit(gradients(jax.vmap(ops.rms_norm, (0, None))))(x, weight), on_one_device)


def test_shard_map_and_pmap(on_one_device):
    x, weight = normal(4, 3, 10), normal(10)
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,))
    mapped = jax.shard_map(ops.rms_norm, mesh=mesh, in_specs=(P("rows"), P(), P()), out_specs=P("rows"))
    assert_trees_match(jax.jit(gradients(mapped))(x, weight, 1e-6), on_one_device)
    of_x, of_weight = jax.pmap(gradients(ops.rms_norm), in_axes=(0, None))(x, weight)
    assert_trees_match((of_x, np.asarray(of_weight).sum(0)), on_one_device)


def test_export():
    x, weight = normal(3, 10), normal(10)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("opkiln")]
    export = jax.export.export(jax.jit(ops.rms_norm), disabled_checks=allowed)
    np.testing.assert_array_equal(export(x, weight).call(x, weight), ops.rms_norm(x, weight))
    with pytest.raises(opkiln.ArgumentError, match="'x' has the symbolic shape"):
        export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 10"), "float32"), weight)


def test_a_program_whose_kernel_this_process_lacks_is_refused():
    x = ops.rms_norm(normal(3, 10), normal(10))
    foreign_ticket = np.array([1, 3, 0, 0], np.int64).view(np.int32)
    with pytest.raises(Exception, match=r"other: .* this process has not loaded"):
        jax.ffi.ffi_call("opkiln", jax.typeof(x))(foreign_ticket, x, op="other").block_until_ready()
