"""The kernel cache is invalidated by source changes, and cache errors do not abort a fit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rankgam
from rankgam import compiled

KERNEL_SCRIPT = """
import numpy as np
from compiled import add_four, kernel
from callee import double

@kernel
def accumulate(out):
    add_four(out, 0, double(1.0), (1.0, 2.0, 3.0, 4.0))

accumulate(out := np.zeros(4))
print(out.sum(), len(accumulate.stats.cache_hits))
"""
CALLEE_SOURCE = (
    "from compiled import kernel_helper\n@kernel_helper\ndef double(x):\n    return 2 * x\n"
)


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs a kernel and returns its result and its number of cache hits."""
    shutil.copy(compiled.__file__, tmp_path)
    (tmp_path / "script.py").write_text(KERNEL_SCRIPT)
    (tmp_path / "callee.py").write_text(CALLEE_SOURCE)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-B", tmp_path / "script.py"]
    return lambda: subprocess.check_output(command, env=environment, text=True).strip()


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_changed_intrinsic_or_callee_invalidates_cache(run_script, tmp_path):
    assert [run_script(), run_script()] == ["20.0 0", "20.0 1"]
    replace_text(tmp_path / "compiled.py", "builder.fadd", "builder.fsub")
    assert run_script() == "-20.0 0"
    replace_text(tmp_path / "callee.py", "2 * x", "3 * x")
    assert run_script() == "-30.0 0"


def test_corrupt_or_unwritable_index_is_cache_miss(run_script, tmp_path):
    run_script()
    (index_path,) = tmp_path.rglob("*.nbi")
    index_path.write_bytes(b"")
    assert [run_script(), run_script()] == ["20.0 0", "20.0 1"]
    index_path.unlink()
    index_path.mkdir()  # neither readable nor replaceable
    assert run_script() == "20.0 0"


def test_fit_with_jit_disabled_matches_compiled_fit():
    path = Path(__file__).parent.parent / "examples" / "stackloss.csv"
    script = "import sys, rankgam; print(rankgam.fit(sys.argv[1], sys.argv[2]).intercept)"
    response = rankgam.read_table(path).columns[-1]
    output = subprocess.check_output(
        [sys.executable, "-W", "error", "-c", script, path, response],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
    )
    assert float(output) == pytest.approx(rankgam.fit(path, response).intercept)
