"""Linking, and the functions that fused kernels share with C."""

import numpy as np
import pytest
from support.launch import native
from support.wgsl import check, needs_unfused_cpu, open_adapter

from graph.engines.program import ARITIES, INTEGER_FORMULAS
from graph.engines.wgpu.library import definitions, link

HYPER = np.array([0.01, 0.1, 0.5, 0.9, 0.99, 1e-8])
SQUARES = np.array(7.0)


def linked_names(source, **options):
    linked = link(source, **options)
    assert linked.startswith(source)
    return {name for name, text in definitions(**options).items() if text in linked}


def test_link_adds_only_what_the_source_needs():
    always = {"opaque_zero", "I64", "F64"}
    assert linked_names("let x = it.nan + my_nan; // pk_exp") == always
    assert linked_names("is_nan(x)") == always | {"is_nan", "f32_magnitude"}
    assert "f32_raised" in linked_names("formula_add_f32", unflushed=True)
    assert "f32_raised" not in linked_names("formula_add_f32")


@pytest.mark.parametrize("unflushed", [False, True])
def test_every_formula_is_there_and_every_definition_is_valid(unflushed):
    formulas = {f"formula_{name}_{t}" for name in ARITIES for t in ("f32", "f64")}
    formulas |= {f"formula_{name}_i64" for name in INTEGER_FORMULAS}
    assert {name for name in definitions(unflushed) if name.startswith("formula_")} == formulas
    source = f"/* {' '.join(definitions())} */ @compute @workgroup_size(1) fn main() {{}}"
    open_adapter().pipeline(link(source, unflushed), 0)


def wide(number):
    low, high = np.array([number]).view(np.uint32)
    return f"vec2({low}u, {high}u)"


def test_draws_and_dropout_are_those_of_the_cpu():
    key, stream, p = np.array([-(2**62) - 5, 2**40 + 1]), 3, 0.3
    index = np.arange(1000)
    draws, factors = np.empty_like(index), np.empty(len(index), np.float32)
    native("random_bits", [draws], [key], [stream])
    native("dropout", [factors], [np.ones_like(factors), key], [p, stream])
    seeds = ", ".join(map(wide, [*key, stream]))
    expected = {
        ("i64", f"i64_from_i32(pk_random_draw(pk_random_prepare({seeds}), a.x, a.y))"): draws,
        ("f32", f"pk_dropout_factor(pk_dropout_prepare({seeds}, {wide(p)}), a.x, a.y)"): factors,
    }
    check(expected, index)


def check_update(statements, columns, states):
    """`statements` change p, m and v, which should then be `states`."""
    update = f"""fn update(g: f32, before: vec3<f32>) -> vec3<f32> {{
        let hyper = array<F64, PK_HYPER_COUNT>({", ".join(map(wide, HYPER))});
        var squares = {wide(SQUARES)};
        var p = before.x; var m = before.y; var v = before.z;
        {statements}
        return vec3(p, m, v);
    }}"""
    expected = {("f32", f"updated[{i}]"): state for i, state in enumerate(states)}
    check(expected, *columns, definitions=update, first="let updated = update(a, vec3(b, c, d));")


@pytest.fixture
def columns():
    g, p, m, v = np.random.default_rng(0).normal(size=(4, 500)).astype(np.float32)
    return g, p, m, v * v


@needs_unfused_cpu
def test_an_adamw_update_is_that_of_the_cpu(columns):
    g, p, m, v = (it.copy() for it in columns)
    outs = [p, None, m, v, None, np.array(4)]
    native("adamw", outs, [g, HYPER, SQUARES], [0, 0, 1], isa="generic")
    statements = f"""let scale = pk_grad_scale(hyper, &squares, 0);
        pk_adamw_update(pk_adamw_prepare(hyper, scale, 1, 0, {wide(5)}), g, &p, &m, &v);"""
    check_update(statements, columns, [p, m, v])


@needs_unfused_cpu
@pytest.mark.parametrize("momentum", [False, True])
def test_an_sgd_update_is_that_of_the_cpu(columns, momentum):
    g, p, m, v = (it.copy() for it in columns)
    outs = [p, None, m if momentum else None, np.array(4)]
    native("sgd", outs, [g, HYPER, None], [1, 1], isa="generic")
    factors = f"pk_sgd_prepare(hyper, pk_unclipped_grad_scale(hyper, 1), 1, {wide(5)})"
    update = "pk_sgd_update({}, g, &p, &m);" if momentum else "pk_plain_sgd_update({}, g, &p);"
    check_update(update.format(factors), columns, [p, m, v])
