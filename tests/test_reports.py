"""Tests that `explain` and `pullback run --profile` are accurate and escape user text."""

import functools
import os
import re
import shutil
import subprocess
import sys
import time
from html.parser import HTMLParser

import numpy as np
import pytest

import pullback
import pullback.numpy as pnp
from pullback import explain, grad, jit, lax
from pullback.reports import measured_limits
from pullback.reports.explanation import FORMS
from pullback.reports.profile import profiling

explain_silently = functools.partial(explain, seconds=0.01, show=False)
X = np.random.default_rng(0).standard_normal((96, 96), np.float32) / 10
MARKUP = '<img src=x onerror="document.title=1"></text>[bold]&amp;'


def layer(w, x):
    product = x @ w
    return pnp.tanh(product)


def find_stages(report, word):
    return [stage for stage in report.stages if word in stage.title]


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


# explain


def test_explain_prints_source_lines_schedule_and_rate(capsys):
    report = explain(layer, seconds=0.01)(X, X)
    np.testing.assert_array_equal(report.result, jit(layer)(X, X))
    printed = capsys.readouterr().out
    assert printed.strip() == str(report)
    line = layer.__code__.co_firstlineno + 1
    for fragment in [
        "explain(layer)", "contraction → f32[96,96]", f"test_reports.py:{line}, in layer",
        "x @ w", "pnp.tanh(product)", "spatial 96x96, reduction 96", "register tile", "GFLOP/s",
        "peak",
        "73.7 kB of arguments, 36.9 kB of results",
    ]:  # fmt: skip
        assert fragment in printed


@pytest.mark.parametrize(
    ("f", "operations", "arrays_accessed"),
    [
        (lambda x, y: x @ y, 2 * 96**3, 3),
        (lambda x, y: x * y + x, 2 * 96**2, 3),
        (lambda x, y: x[:48] - y[48:], 96**2 / 2, 1.5),
        (lambda x, y: x.max(1), 96**2, 1 + 1 / 96),
        (lambda x, y: x.cumsum(1), 96**2, 2),
    ],
)
def test_work_is_counted_exactly(f, operations, arrays_accessed):
    stages = explain_silently(f)(X, X.T).stages
    assert sum(stage.work.operations for stage in stages) == operations
    assert sum(stage.work.bytes for stage in stages) == pytest.approx(arrays_accessed * X.nbytes)


def test_explain_counts_loop_iterations_and_branch_executions():
    def f(x, trip_count):
        def step(i, x):
            return lax.cond(i % 3 == 0, lambda: x @ x, lambda: pnp.sort(x))

        return lax.fori_loop(0, trip_count, step, x)

    report = explain_silently(f)(X, 7)
    (loop,), (product,), (sort,) = (find_stages(report, w) for w in ("loop", "contr", "Sort"))
    assert (loop.runs, product.runs, sort.runs) == (1, 3, 4)
    assert product.work.operations == 3 * 2 * 96**3 <= loop.work.operations
    assert "pnp.sort(x)" in str(sort.sources[0])
    # The index update is too short to time.
    assert any(stage.seconds is None for stage in loop.children)


def test_explain_attributes_time_to_callback_and_runs_effects_once():
    calls = []

    def f(x):
        pullback.debug.callback(lambda x: calls.append(time.sleep(0.2)), x + 1)
        return x * 2

    report = explain_silently(f)(X)
    (callback,) = find_stages(report, "in Python")
    assert len(calls) == 1
    assert 0.2 <= callback.seconds <= report.seconds
    assert max(report.stages, key=lambda stage: stage.seconds) is callback


def test_tile_execution_counts_include_all_threads():
    x, w = pnp.ones((8192, 64)), pnp.ones((64, 512)) / 64
    report = explain_silently(lambda x, w: pullback.nn.softmax(x @ w) @ w.T)(x, w)
    (tiles,) = find_stages(report, "tiles")
    assert {stage.runs for stage in tiles.children} == {int(tiles.title.split()[0])}
    assert tiles.work.operations >= 2 * 2 * 8192 * 64 * 512
    assert "tiles:" in report.form("stages")


def test_explain_accepts_same_arguments_as_jit():
    counter = pullback.Variable(pnp.zeros(()))

    @functools.partial(jit, static_argnames="power")
    def f(tree, power, *, scale):
        counter.assign(counter.value + 1)
        return {"y": scale * tree["x"] ** len(power) + captured, "same": tree["x"]}

    captured = pnp.arange(3.0)
    report = explain_silently(f)({"x": captured}, "ab", scale=2.0)
    assert report.result["y"].tolist() == [0, 3, 10]
    assert counter.value == 1
    assert explain_silently(lambda x, n: x[:n], static_argnums=1)(X, 2).result.shape == (2, 96)


@pytest.mark.parametrize("f", [lambda x: None, lambda x: x, lambda x: x[:0] + 1])
def test_explain_handles_function_without_operations(f, tmp_path):
    report = explain_silently(f)(X)
    report.write_html(tmp_path / "page.html")
    assert sum(stage.work.operations for stage in report.stages) == 0
    assert "per call" in str(report)


def test_each_form_can_be_printed():
    report = explain_silently(lambda w, x: pnp.sort(layer(w, x).cumsum(0)))(X, X)
    fragments = {
        "graph": ["graph(", "Contract"], "rewritten": ["graph(", "Contract"],
        "stages": ["total = add(L[", "cumulative add along i0 of tanh(", "python.Sort("],
        "loops": ["main = function", "fma("], "llvm": ["define", "@main"], "assembly": ["main:"],
    }  # fmt: skip
    for name in FORMS:
        assert all(fragment in report.form(name) for fragment in fragments[name]), report.form(name)
    assert "clock_gettime" not in report.form("llvm")
    with pytest.raises(ValueError, match=r"(?s)no form called 'hlo'.*'assembly'"):
        report.form("hlo")


def test_listing_names_common_subexpressions():
    def f(x):
        for _ in range(40):
            x = x * x - x  # As a tree, this would have 3**40 leaves.
        return x

    assert len(explain_silently(f)(X).form("stages")) < 5000


def test_explain_rejects_invalid_use():
    with pytest.raises(TypeError, match=r"(?s)cannot be inside grad.*explain\(grad\(f\)\)"):
        grad(lambda x: explain_silently(pnp.sin)(x).result)(1.0)
    with pytest.raises(TypeError, match=r"explain\(f\)\(x\)"):
        explain(pnp.ones(3))
    with pytest.raises(IndexError):
        explain_silently(lambda x, i: x[i])(X, 96)


def test_measured_limits_are_plausible():
    limits = measured_limits()
    assert 1e8 < limits.peak / limits.threads < 1e12
    assert all(1e7 < rate / limits.threads < 2e12 for _, rate in limits.bandwidths)
    assert limits.bandwidth(1) == limits.bandwidths[0][1]
    assert limits.bandwidth(1e12) == limits.bandwidths[-1][1]


@pytest.fixture
def report_with_markup():
    def f(x):
        return x @ x  # </pre><script>document.title = 2</script>

    f.__name__ = MARKUP + "\x1b[2J"
    return explain_silently(f)(X)


def test_names_and_source_lines_are_escaped(report_with_markup, tmp_path):
    assert MARKUP in str(report_with_markup) and "\x1b" not in str(report_with_markup)
    report_with_markup.write_html(tmp_path / "page.html")
    page = PageParser((tmp_path / "page.html").read_text("utf-8"))
    assert MARKUP in page.text and "</pre><script>" in page.text
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_html_report_loads_in_browser(report_with_markup, tmp_path):
    report_with_markup.write_html(path := tmp_path / "page.html")
    command = [
        "chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
        "--disable-background-networking", "--disable-component-update", "--disable-sync",
        *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={tmp_path / 'browser'}",
        "--dump-dom", path.as_uri(),
    ]  # fmt: skip
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    page = PageParser(dom)
    assert "<title>explain(&lt;img" in dom
    assert (page.tags.count("svg"), page.tags.count("circle")) == (2, 1)
    assert not {"img", "script"} & set(page.tags)


# The profile


def get_retrace_reasons(script):
    with profiling("script") as profile:
        script()
    return [reason for _, _, reason in profile.retraces]


def test_time_is_split_by_function_and_phase():
    def slow_to_trace(x):
        time.sleep(0.1)
        return jit(pnp.sin)(x)

    def slow_to_run(x):
        return pullback.pure_callback(lambda x: time.sleep(0.05) or x, x, x)

    with profiling("script") as profile:
        functions = jit(slow_to_trace), jit(slow_to_run), jit(grad(slow_to_trace))
        for _ in range(3):
            [f(pnp.ones(())) for f in functions]
    entries = {name.split(" at ")[0]: entry.phase_stats for name, entry in profile.entries.items()}
    for name in "jit(slow_to_trace)", "jit(slow_to_run)", "jit(grad(slow_to_trace))":
        assert [tally.count for tally in entries[name].values()] == [1, 1, 3]
    assert "jit(sin)" not in entries and not profile.retraces
    assert entries["jit(slow_to_trace)"]["tracing"].seconds >= 0.1
    assert entries["jit(slow_to_run)"]["running"].seconds >= 0.15
    assert sum(entry.seconds for entry in profile.entries.values()) <= profile.seconds


class Options:
    def __repr__(self):
        return "Options()"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((X, 1), (X[:2], 1), "`x` was f32[96,96], now f32[2,96]"),
        (({"w": X}, 1), ({"w": X > 0}, 1), "`x['w']` was f32[96,96], now bool[96,96]"),
        ((np.float32(1), 1), (1.0, 1), "`x` was f32[], now f32[] (weakly typed"),
        (([X], 1), ([X, X], 1), "`x` has another structure: at the root"),
        ((X, 1), (X, 1.0), "the static argument `mode` was 1, now 1.0"),
        ((X, Options()), (X, Options()), "`mode` prints as before, but is not equal"),
        ((X,), (X, 1), "it was given (x), now (x, mode)"),
    ],
)
def test_retrace_reason_names_changed_argument(first, second, expected):
    f = jit(lambda x, mode=None: x, static_argnames="mode")
    (actual,) = get_retrace_reasons(lambda: [f(*args) for args in (first, second, first, second)])
    assert expected in actual


def test_retrace_reasons_other_than_arguments():
    def double(x):
        return 2 * x

    def change_setting():
        (f := jit(double))(X)
        with pullback.numpy_rank_promotion("raise"):
            f(X)

    def change_captured_scalar():
        for rate in 0.5, 0.25:
            lax.scan(lambda total, x, rate=rate: (rate * total + x, None), 0.0, X[0])

    assert "numpy_rank_promotion was 'allow', now 'raise'" in get_retrace_reasons(change_setting)[0]
    assert "Apply jit once" in get_retrace_reasons(lambda: [jit(double)(X) for _ in range(2)])[0]
    solve = functools.partial(pullback.scipy.sparse.linalg.cg, double, X[0])
    assert "Call it under jit" in get_retrace_reasons(lambda: [solve(), solve()])[0]
    assert "a scalar that it captures" in get_retrace_reasons(change_captured_scalar)[0]


def test_backward_pass_is_not_reported_as_retrace():
    product = lambda xs: lax.scan(lambda total, x: (total * x, None), 1.0, xs)[0]
    for f in grad(product), grad(jit(product)):
        assert get_retrace_reasons(functools.partial(f, X[0])) == []
        assert len(get_retrace_reasons(lambda f=f: [f(X[0]), f(X[0, :90])])) >= 2


def test_entry_name_includes_only_transform_wrappers():
    with profiling("script") as profile:
        jit(grad(pnp.sin))(1.0)
    assert [name.split(" at ")[0] for name in profile.entries] == ["jit(grad(sin))"]


def run_command(*arguments, cwd):
    command = [sys.executable, "-m", "pullback", "run", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


def test_profile_reports_after_exit_or_exception(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys, jax\n"
        "step = jax.jit(lambda x: x @ x)\n"
        "print(*[step(jax.numpy.ones((n, n))).sum() for n in (4, 4, 5)], sys.argv[1:])\n"
        "jax.jit(lambda x: x * 2)(jax.numpy.ones(9))\n"
        "os.chdir('..')\n"
        "sys.exit(3)\n"
    )
    process = run_command("--profile=page.html", "train.py", "--profile", cwd=tmp_path)
    assert (process.returncode, process.stdout) == (3, "64.0 64.0 125.0 ['--profile']\n")
    assert re.search(r"jit\(<lambda>\) at train.py:2 .*s +2 .*s +2 .*s +3 ", process.stderr)
    assert "train.py:3" in process.stderr and "`x` was f32[4,4], now f32[5,5]" in process.stderr
    page = PageParser((tmp_path / "page.html").read_text("utf-8"))
    assert "jit(<lambda>) at train.py:2" in page.text and "circle" in page.tags

    process = run_command("--profile", "-c", "1 / 0", cwd=tmp_path)
    assert process.returncode == 1 and "total" in process.stderr
    assert process.stderr.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize(
    "arguments", [["--profile"], ["--profile=none/page.html", "-c", "print()"]]
)
def test_profile_rejects_bad_arguments_before_running(arguments, tmp_path):
    process = run_command(*arguments, cwd=tmp_path)
    assert (process.returncode, process.stdout) == (2, "") and "profile" in process.stderr
