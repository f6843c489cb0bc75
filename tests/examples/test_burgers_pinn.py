"""The physics-informed network: its reference is right, it learns, and the benchmark times it."""

import re
from importlib import import_module

import numpy as np
import pytest
from support.processes import ROOT

from graph import Builder

pytest.importorskip("matplotlib")
pinn = import_module("burgers_pinn")


def test_the_reference_solves_the_equation():
    def u(dx, dt):
        return pinn.exact(x + dx, t + dt)

    x, t = np.random.default_rng(0).uniform((-1, 0.01), 1, (200, 2)).T
    h = 1e-5
    u_t, u_x = (u(0, h) - u(0, -h)) / (2 * h), (u(h, 0) - u(-h, 0)) / (2 * h)
    u_xx = (u(h, 0) - 2 * u(0, 0) + u(-h, 0)) / h**2
    np.testing.assert_allclose(u_t + u(0, 0) * u_x, pinn.VISCOSITY * u_xx, atol=1e-3)
    np.testing.assert_allclose(u(0, -t), -np.sin(np.pi * x), atol=1e-12)
    np.testing.assert_allclose(u(np.sign(x) - x, 0), 0, atol=1e-12)
    # The steepest slope of the shock, as Basdevant and others (1986) give it.
    x, t = np.array(0.0), np.array(1.6037 / np.pi)
    assert (u(1e-6, 0) - u(-1e-6, 0)) / 2e-6 == pytest.approx(-152.00516, abs=1e-3)


def test_a_short_run_learns_and_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pinn, "INTERIOR_POINTS", 128)
    monkeypatch.setattr("sys.argv", ["", "--steps", "600", "--plot", str(tmp_path / "new/u.png")])
    pinn.main()
    first, *_, last = re.findall(r"loss (\S+), relative L2 error (\S+)", capsys.readouterr().out)
    assert float(last[0]) < 0.7 * float(first[0])
    assert float(last[1]) < float(first[1]) < 1
    assert (tmp_path / "new/u.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_times_this_network(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    workload = import_module("steps.workloads").WORKLOADS["pinn"]
    b, model, weights = Builder(), pinn.Solution(), workload.weights()
    model.load_state_dict({f"layers.{name}": array for name, array in weights.items()})
    ours = b.build(pinn.loss_of(model, b.input("interior"), b.input("boundary")))
    timed = import_module("steps.on_pinarena").make_graph(workload, weights)
    batch = pinn.draw_points(np.random.default_rng(1))
    assert ours.forward(*batch) == timed.forward(*workload.batches()[0])
