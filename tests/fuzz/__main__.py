"""Check random programs, each in a subprocess, and print each failure after shrinking it."""

import argparse
import gc
import os
import signal
import sys
import traceback
import warnings

from fuzz.accuracy.checks import check_program, choose_machine
from fuzz.accuracy.programs import FAMILY_WEIGHTS, generate_program
from fuzz.checks import check_against_reference
from fuzz.compiler_configs import CompilerConfig
from fuzz.operations import OPERATIONS
from fuzz.programs import generate_random_program
from pullback.runtime import python_entry

_TIMEOUT_SECONDS = 60
_PROGRESS_INTERVAL = 100


def find_failure(program, machine):
    """Return the failure report, or "". Its first line is the exception type or the signal."""
    return run_in_subprocess(check_against_reference, program, machine)


def run_in_subprocess(function, *args):
    """Call `function(*args)` in a forked process. Return its exception or signal as text, or ""."""
    reader, writer = os.pipe()
    if not (child_pid := os.fork()):
        signal.alarm(_TIMEOUT_SECONDS)
        try:
            function(*args)
        except Exception as exception:
            frames = traceback.extract_tb(exception.__traceback__)
            stack_text = "".join(traceback.format_list(frames[-4:]))
            error_type = type(exception).__name__
            os.write(writer, f"{error_type}\n{stack_text}{str(exception)[:600]}".encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        report, status = pipe.read(), os.waitpid(child_pid, 0)[1]
    return signal.strsignal(os.WTERMSIG(status)) if os.WIFSIGNALED(status) else report


def shrink_failure(program, machine, report):
    """Greedily simplify `program` and `machine` while they fail with the same type of error."""
    while True:
        candidates = [(program, m) for m in machine.generate_simplifications()]
        for candidate in candidates + [(p, machine) for p in program.generate_simplifications()]:
            if (candidate_report := find_failure(*candidate)).split("\n")[0] == report.split("\n")[
                0
            ]:
                (program, machine), report = candidate, candidate_report
                break
        else:
            return program, machine, report


def run_accuracy_checks(seeds, family_names):
    """Print each program that violates the accuracy contract, and return their count."""
    families = [f for f in FAMILY_WEIGHTS if f.__name__.removeprefix("write_") in family_names]
    failure_count = 0
    for program_count, seed in enumerate(seeds, 1):
        program = generate_program(seed, families or list(FAMILY_WEIGHTS))
        if report := run_in_subprocess(check_program, program, seed):
            failure_count += 1
            print(f"=== {seed}", program, choose_machine(seed), report, sep="\n", flush=True)
        if program_count % _PROGRESS_INTERVAL == 0:
            print(f"checked {program_count} programs", file=sys.stderr)
    return failure_count


def run_schedule_checks(seeds, operation_names, shrink):
    """Print each program that fails under a random schedule, and return their count."""
    operations = [op for op in OPERATIONS if op.__name__ in operation_names] or OPERATIONS
    failure_count = 0
    for seed in seeds:
        program, machine = generate_random_program(seed, operations), CompilerConfig.from_seed(seed)
        if report := find_failure(program, machine):
            failure_count += 1
            case = program, machine, report
            print(f"=== {seed}", *(shrink_failure(*case) if shrink else case), sep="\n", flush=True)
    return failure_count


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--only", nargs="+", default=[], help="the names of operations to use")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument(
        "--accuracy",
        action="store_true",
        help="check the accuracy contract on ill-conditioned data; --only then names program "
        "families, such as norm or convolution, and failures are not shrunk",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    python_entry.STACK_BYTES = 8  # So that every arena is allocated, and has guard pages.
    # The children need not start LLVM.
    check_against_reference(generate_random_program(0, OPERATIONS), CompilerConfig(0, "", 1, ()))
    gc.freeze()  # A collection in a child would copy every page that holds an object.
    seeds = range(options.seed, options.seed + options.count)
    if options.accuracy:
        failure_count = run_accuracy_checks(seeds, options.only)
    else:
        failure_count = run_schedule_checks(seeds, options.only, shrink=not options.no_shrink)
    print(f"{failure_count} of {options.count} programs failed")
    return bool(failure_count)


sys.exit(main())
