import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("framework", ["torch", "paddle", "jax"])
def test_example_learns_the_digits_and_reports_its_workers(framework, tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / f"train_{framework}.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", done.stdout)[1]) >= 94
    assert "worker" in done.stdout.lower()
    if framework == "torch":  # The demo.
        assert "/23" in done.stderr, "no progress bar"
