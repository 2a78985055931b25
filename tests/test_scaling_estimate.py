"""`explain` estimates the speed-up on 32 threads from the stages' times and task counts."""

import numpy as np
import pytest

import pullback.numpy as jnp
from pullback import explain, lax, make_jaxpr
from pullback.backends.cpu import pipeline
from pullback.backends.cpu.program_emitter import lower_program
from pullback.compiler.options import CompileOptions
from pullback.loops.target import NAMED_TARGETS
from pullback.reports.instrumentation import LaunchRecorder
from pullback.reports.scaling import Scaling, ScalingModel


def make_model(f, *args):
    """Return the model of `f` as measured on two threads, and its only stage."""
    target, graph, recorder = (
        NAMED_TARGETS["avx2"],
        make_jaxpr(f)(*args).graph,
        LaunchRecorder(),
    )
    program, many = (pipeline.build_stages(graph, CompileOptions(target, n)) for n in (2, 32))
    lower_program(program, target, recorder)
    (stage,) = program.block
    return ScalingModel(program.block, many.block, recorder.launches, 2, target), stage


def test_kernel_of_one_task_gains_nothing():
    model, stage = make_model(jnp.sin, np.zeros(8, np.float32))
    assert model.estimate_launch(stage, 3.0, 1) == (3.0, 3.0)


def test_elementwise_kernel_pays_for_each_dispatch():
    model, stage = make_model(jnp.sin, np.zeros(1 << 20, np.float32))
    assert model.estimate_launch(stage, 16.0, 1000) == pytest.approx((32.0, 1.002))


def test_product_is_divided_again_for_many_threads():
    model, stage = make_model(jnp.matmul, *np.zeros((2, 512, 512), np.float32))
    assert model.counterparts[id(stage)].schedule.task_count > stage.schedule.task_count
    assert 20 < model.estimate_launch(stage, 1.0, 1).speedup < 32


def test_untimed_part_of_a_loop_is_serial():
    model, _ = make_model(jnp.sin, np.zeros(8, np.float32))
    assert model.estimate_region(5.0, [(4.0, Scaling(8.0, 0.25))]) == (9.0, 1.25)


def test_report_marks_the_estimate():
    def iterate(x):
        return lax.fori_loop(0, 100, lambda _, y: jnp.sin(y), x)

    report = explain(iterate, seconds=0, show=False)(1.0)
    assert report.scaling.speedup == pytest.approx(1.0)
    assert "Estimate, not measured: 1.0x" in str(report)
