"""Export the cost gradient of a model-predictive controller, and run the controller in C.

The controller steers a quadrotor or a cart-pole by gradient descent on its next controls. This
script writes `controller.o`, `controller.h` and a C program, and compiles and runs that. If CasADi
is installed, the same C program then runs on CasADi's generated code for the same function.

    python examples/deployment/mpc.py [--model cart-pole] [--output-directory DIRECTORY]
"""

import argparse
import importlib.util
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pullback
import pullback.numpy as jnp
from pullback import export, jit, lax, value_and_grad

TIME_STEP, GRAVITY, CONTROL_WEIGHT = 0.02, 9.81, 0.001

MAIN_PROGRAM = """\
#include <stdio.h>
#include <string.h>
#include <time.h>
#include "controller.h"

enum { SIZE = HORIZON * CONTROL_COUNT, ITERATION_COUNT = 50 };
static char workspace[CONTROLLER_WORKSPACE_BYTES];

int main(void) {
    double state[] = {INITIAL_STATE}, next[sizeof state / sizeof *state];
    double controls[SIZE] = {0}, gradient[SIZE], cost, first_cost = 0, min_seconds = 1e9;
    for (int step = 0; step < STEP_COUNT; step++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int iteration = 0; iteration < ITERATION_COUNT; iteration++) {
            if (controller(controls, state, &cost, next, gradient, workspace)) return 1;
            if (!step && !iteration) first_cost = cost;
            for (int i = 0; i < SIZE; i++) controls[i] -= LEARNING_RATE * gradient[i];
        }
        clock_gettime(CLOCK_MONOTONIC, &end);
        double seconds = (end.tv_sec - start.tv_sec) + 1e-9 * (end.tv_nsec - start.tv_nsec);
        if (seconds < min_seconds) min_seconds = seconds;
        memcpy(state, next, sizeof state);  /* The model stands in for the plant. */
        memmove(controls, controls + CONTROL_COUNT, (SIZE - CONTROL_COUNT) * sizeof *controls);
    }
    printf("%.2f us per gradient, cost from %.6f to %.6f",
           min_seconds / ITERATION_COUNT * 1e6, first_cost, cost);
    return 0;
}
"""
CASADI_HEADER = """\
#define CONTROLLER_WORKSPACE_BYTES 8
int generated(const double **arguments, double **results, long long *iw, double *w, int memory);
static int controller(const double *controls, const double *state, double *cost, double *next,
                      double *gradient, void *workspace) {
    const double *arguments[] = {controls, state};
    double *results[] = {cost, next, gradient};
    return generated(arguments, results, 0, workspace, 0);
}
"""


def compute_cart_pole_derivative(state, control, math):
    """The state is (position, angle, and their rates). `math` is `jnp` or `casadi`."""
    pole_mass, total_mass, length = 0.1, 1.1, 0.5
    sine, cosine = math.sin(state[1]), math.cos(state[1])
    drive = (control[0] + pole_mass * length * state[3] ** 2 * sine) / total_mass
    inertia = length * (4 / 3 - pole_mass / total_mass * cosine**2)
    angular_acceleration = (GRAVITY * sine - cosine * drive) / inertia
    acceleration = drive - pole_mass * length / total_mass * angular_acceleration * cosine
    return [state[2], state[3], acceleration, angular_acceleration]


def compute_quadrotor_derivative(state, control, math):
    """The state is (position, velocity, attitude quaternion minus the identity, body rates)."""
    w, (x, y, z, p, q, r) = state[6] + 1, (state[i] for i in range(7, 13))
    thrust = GRAVITY + control[0] + control[1] + control[2] + control[3]
    return [
        state[3], state[4], state[5],
        2 * (x * z + w * y) * thrust, 2 * (y * z - w * x) * thrust,
        (1 - 2 * (x * x + y * y)) * thrust - GRAVITY,
        0.5 * (-x * p - y * q - z * r), 0.5 * (w * p + y * r - z * q),
        0.5 * (w * q - x * r + z * p), 0.5 * (w * r + x * q - y * p),
        5 * (control[1] - control[3]) - 0.8 * q * r, 5 * (control[2] - control[0]) + 0.8 * p * r,
        control[0] - control[1] + control[2] - control[3],
    ]  # fmt: skip


class Model(NamedTuple):
    compute_derivative: Callable
    initial_state: list[float]
    state_weights: list[float]
    control_count: int
    learning_rate: float


MODELS = {
    "quadrotor": Model(
        compute_quadrotor_derivative,
        [0.5, -0.3, 0.4] + [0] * 10,
        [4] * 3 + [1] * 7 + [0.05] * 3,
        4,
        0.005,
    ),
    "cart-pole": Model(compute_cart_pole_derivative, [0, 0.2, 0, 0], [1, 10, 0.1, 0.1], 1, 0.05),
}


def advance_state(model, state, control, math, stack):
    """Return the state after one Runge-Kutta step, and the cost of that step."""
    slopes = [stack(model.compute_derivative(state, control, math))]
    for fraction in 0.5, 0.5, 1.0:
        trial_state = state + fraction * TIME_STEP * slopes[-1]
        slopes.append(stack(model.compute_derivative(trial_state, control, math)))
    state = state + TIME_STEP / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
    state_cost = math.dot(stack(model.state_weights) * state, state)
    return state, state_cost + CONTROL_WEIGHT * math.dot(control, control)


def build_with_pullback(model, horizon, directory):
    def compute_cost(controls, state):
        """Return the cost over the horizon, and the state after the first control."""

        def run_step(state, control):
            state, cost = advance_state(model, state, control, jnp, jnp.array)
            return state, (state, cost)

        _, (states, costs) = lax.scan(run_step, state, controls)
        return costs.sum(), states[0]

    with pullback.enable_x64():
        function = jit(value_and_grad(compute_cost, has_aux=True))
        controls, state = np.zeros((horizon, model.control_count)), np.float64(model.initial_state)
        exported = export.export(function)(controls, state)
    export.write_c_library(exported, directory, name="controller")


def build_with_casadi(model, horizon, directory):
    import casadi

    controls = casadi.SX.sym("controls", horizon * model.control_count)
    states, cost = [casadi.SX.sym("state", len(model.initial_state))], 0
    for control in casadi.vertsplit(controls, model.control_count):
        state, step_cost = advance_state(model, states[-1], control, casadi, casadi.vcat)
        states, cost = [*states, state], cost + step_cost
    results = [cost, states[1], casadi.gradient(cost, controls)]
    generator = casadi.CodeGenerator("generated.c")
    generator.add(casadi.Function("generated", [controls, states[0]], results, {"cse": True}))
    generator.generate(f"{directory}/")
    (directory / "controller.h").write_text(CASADI_HEADER)
    command = ["cc", "-O3", "-march=native", "-c", "generated.c", "-o", "controller.o"]
    subprocess.run(command, cwd=directory, check=True)


def run_controller(build, model, horizon, step_count, directory):
    directory.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    build(model, horizon, directory)
    build_seconds = time.perf_counter() - start
    (directory / "main.c").write_text(MAIN_PROGRAM)
    macros = {
        "INITIAL_STATE": str(model.initial_state)[1:-1], "CONTROL_COUNT": model.control_count,
        "HORIZON": horizon, "STEP_COUNT": step_count, "LEARNING_RATE": model.learning_rate,
    }  # fmt: skip
    flags = [f"-D{name}={value}" for name, value in macros.items()]
    command = ["cc", "-O2", *flags, "main.c", "controller.o", "-lm", "-o", "main"]
    subprocess.run(command, cwd=directory, check=True)
    output = subprocess.check_output([directory / "main"], text=True)
    print(f"{directory.name}: built in {build_seconds:.2f} s, {output}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="quadrotor")
    parser.add_argument("--horizon", type=int, default=40)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output-directory", type=Path)
    options = parser.parse_args()
    builders = {"pullback": build_with_pullback}
    if importlib.util.find_spec("casadi"):
        builders["casadi"] = build_with_casadi
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(options.output_directory or temporary_directory).resolve()
        for name, build in builders.items():
            run_controller(
                build, MODELS[options.model], options.horizon, options.steps, root / name
            )


if __name__ == "__main__":
    main()
