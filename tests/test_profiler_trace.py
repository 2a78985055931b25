"""Check the Chrome trace that `profiler` writes."""

import gzip
import json

import pytest

import pullback as pb
import pullback.numpy as jnp
from pullback import profiler


def read_events(log_directory):
    (path,) = log_directory.glob("plugins/profile/*/perfetto_trace.json.gz")
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def test_trace_nests_calls_of_cached_function_in_annotations(tmp_path):
    @pb.jit
    def double(x):
        return 2 * x

    x = jnp.ones(3)
    double(x)
    with profiler.trace(tmp_path):
        for step in range(3):
            with profiler.StepTraceAnnotation("train", step_num=step):
                assert profiler.annotate_function(double, name="inner")(x)[0] == 2
    events = read_events(tmp_path)
    steps = [event for event in events if event["name"] == "train"]
    calls = [event for event in events if event["name"].startswith("running jit(double)")]
    assert [event["args"] for event in steps] == [{"step_num": str(i)} for i in range(3)]
    assert sum(event["name"] == "inner" for event in events) == 3
    for step, call in zip(steps, calls, strict=True):
        assert step["ph"] == call["ph"] == "X" and step["tid"] == call["tid"]
        assert step["ts"] <= call["ts"] <= call["ts"] + call["dur"] <= step["ts"] + step["dur"]


def test_trace_is_written_after_exception(tmp_path):
    with profiler.TraceAnnotation("before"):
        pass
    with pytest.raises(KeyError), profiler.trace(tmp_path), profiler.TraceAnnotation("failed"):
        raise KeyError
    assert [event["name"] for event in read_events(tmp_path)] == ["failed"]


def test_unbalanced_start_and_stop_raise(tmp_path):
    with profiler.trace(tmp_path), pytest.raises(RuntimeError, match="stop_trace first"):
        profiler.start_trace(tmp_path)
    with pytest.raises(RuntimeError, match="start_trace first"):
        profiler.stop_trace()
