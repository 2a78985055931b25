"""The accuracy contract: componentwise error, range, exact zeros and non-negativity."""

import random

import numpy as np

import pullback
from fuzz.accuracy.bounds import BoundEvaluator, Enclosure
from fuzz.accuracy.datasets import DATASET_TRANSFORMS, generate_dataset
from fuzz.compiler_configs import CompilerConfig
from fuzz.reference import Reference
from pullback.core.array import as_array
from pullback.core.staging import trace_closed
from pullback.loops import target


def find_violations(actual, expected, has_structural_zeros=False):
    """For each clause of the contract, where `actual` is outside the enclosure `expected`."""
    determined = np.isfinite(expected.error)
    finite = determined & np.isfinite(expected.value)
    with np.errstate(invalid="ignore"):
        outside = finite & (abs(actual - expected.value) > expected.error)
    # Skipping a structural zero removes the NaN of `0 * inf`, but not an infinity.
    requires_nan = determined & np.isnan(expected.value) & (not has_structural_zeros)
    return {
        "not finite": finite & ~np.isfinite(actual),
        "NaN hidden": requires_nan & ~np.isnan(actual),
        "infinity changed": determined & np.isinf(expected.value) & (actual != expected.value),
        "negative": (actual < 0) & expected.nonnegative,
        "inexact zero": outside & (expected.value == 0) & (expected.error == 0),
        "flushed to zero": outside & (actual == 0),
        "error above bound": outside,
    }


class ContractChecker:
    """Checks the outputs of `function` for float32 arguments with the shapes of `arrays`."""

    def __init__(self, function, arrays, has_structural_zeros=False):
        self.function = lambda *args: pullback.tree.leaves(function(*args))
        self.graph = trace_closed(self.function, [as_array(x).aval for x in arrays])
        self.has_structural_zeros = has_structural_zeros

    def evaluate_reference(self, *args):
        """The float32 outputs of the program as written, one operation at a time."""
        with Reference(exact=False):
            return self.graph(*args)

    def check_outputs(self, arrays, outputs):
        """A description of each clause that `outputs`, computed from `arrays`, violate."""
        args = [Enclosure.from_exact(x) for x in arrays]
        enclosures = BoundEvaluator().evaluate_graph(self.graph, args)
        descriptions = []
        for index, (output, expected) in enumerate(zip(outputs, enclosures, strict=True)):
            actual = np.asarray(output)
            assert (actual.shape, actual.dtype) == (expected.value.shape, np.float32)
            violations = find_violations(actual, expected, self.has_structural_zeros)
            if (np.isinf(expected.error) & ~np.isfinite(actual)).any():
                # The reference may overflow in an intermediate and still be finite: x / inf is 0.
                evaluator = BoundEvaluator(overflow_to_infinity=True)
                saturated = evaluator.evaluate_graph(self.graph, args)[index]
                violations["not finite"] |= find_violations(actual, saturated)["not finite"]
            if not any(mask.any() for mask in violations.values()):
                continue
            reference = self.evaluate_reference(*map(as_array, arrays))[index].values
            # BLAS's triangular solve spreads a NaN to rows that do not depend on it.
            both_nan = np.isnan(actual) & np.isnan(reference)
            for clause, violated in violations.items():
                if (mask := violated & ~both_nan).any():
                    element = tuple(map(int, np.argwhere(mask)[0]))
                    descriptions.append(
                        f"{clause}: {mask.sum()} of {mask.size} elements of output {index}; "
                        f"{list(element)} is {actual[element]:.8g}, expected "
                        f"{expected.value[element]:.8g} +- {expected.error[element]:.3g}, "
                        f"float32 reference {reference[element]:.8g}"
                    )
        return descriptions


def choose_machine(seed):
    """A random target. Half of the configurations apply every rewrite, even an unprofitable one."""
    rng = random.Random(f"accuracy machine {seed}")
    overrides = rng.choice([(), ("algebraic rewrites",)])
    return CompilerConfig(
        seed, rng.choice(["", *target.NAMED_TARGETS]), rng.choice([1, 1, 1, 2]), overrides
    )


def generate_datasets(program, seed):
    return [
        generate_dataset(np.random.default_rng([seed, index]), program.inputs, transform)
        for index, transform in enumerate(DATASET_TRANSFORMS)
    ]


def check_program(program, seed, compiled=True):
    """Raise `AssertionError` unless `program` meets the contract on a dataset of each kind.

    With `compiled=False` the float32 reference is checked instead, which tests the bound itself.
    """
    datasets = generate_datasets(program, seed)
    checker = ContractChecker(program.build_function(), datasets[0], program.has_structural_zeros)
    evaluate = pullback.jit(checker.function) if compiled else checker.evaluate_reference
    with choose_machine(seed).activate():
        outputs = [evaluate(*map(as_array, arrays)) for arrays in datasets]
    failures = []
    for index, (transform, arrays) in enumerate(zip(DATASET_TRANSFORMS, datasets)):
        if violations := checker.check_outputs(arrays, outputs[index]):
            names = ", ".join(modify.__name__ for modify in transform)
            failures.append(f"dataset {index} ({names}): {violations[0]}")
    assert not failures, "\n".join(failures)
