"""The examples on real data. The one that downloads a model runs only with DOWNLOADS=1."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples" / "vision"


def run_example(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("script", ["digits.py", "clipped_digits.py"])
def test_digits_examples_reach_97_percent_accuracy(script):
    assert float(re.search(r"test accuracy: ([\d.]+)%", run_example(script))[1]) >= 97


@pytest.mark.skipif(not os.environ.get("DOWNLOADS"), reason="it downloads 47 MB; set DOWNLOADS=1")
def test_resnet_prediction_matches_pytorch(tmp_path):
    image_path = tmp_path / "saliency.png"
    assert "ImageNet class 442," in run_example("saliency.py", "--out", image_path)
    assert image_path.read_bytes().startswith(b"\x89PNG")
