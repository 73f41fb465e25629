import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check
from posthoc.devices import kernels


def settings():
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return {
        "products": (matmul.allow_tf32, matmul.fp32_precision),
        "convolutions": (cudnn.allow_tf32, cudnn.conv.fp32_precision),
        "benchmark": cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


@pytest.mark.parametrize(("tf32", "expected"), [(True, (True, "tf32")), (False, (False, "ieee"))])
def test_both_of_torchs_interfaces_show_the_choice_until_it_is_undone(tf32, expected):
    before = settings()
    with kernels(tf32=tf32, cudnn_benchmark=True):
        assert settings() == before | {"products": expected, "convolutions": expected, "benchmark": True}
        with kernels(cudnn_benchmark=True, deterministic=True):
            assert (settings()["benchmark"], settings()["deterministic"]) == (False, True)
    assert settings() == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_check_says_that_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu_check.main()


def test_the_gpu_check_names_what_a_bare_python_lacks():
    done = subprocess.run([sys.executable, "-S", gpu_check.__file__], capture_output=True, text=True)
    assert "Missing for posthoc itself: pip install chardet" in done.stdout
    assert "Missing for the part 'update': pip install ema-pytorch" in done.stdout
    assert (done.returncode, done.stderr) == (1, "Nothing can run without torch.\n")


def test_the_gpu_check_names_a_failed_test(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test_is_one(n): assert n == 1"
    )
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--junitxml=report.xml"]
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert gpu_check.rows_of_report(tmp_path / "report.xml") == [
        ("is one", "1 passed, 1 FAILED"),
        ("is one[2]", "FAILED: assert 2 == 1"),
    ]
