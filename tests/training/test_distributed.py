import subprocess
import sys

import pytest
from support.training import TINY_OPTIONS

from multibox import Run

START_METHOD = "fork" if sys.platform == "linux" else "spawn"

# This is `torchrun`, except that forked ranks share one import of PyTorch.
TWO_RANK_PROGRAM = f"""
import logging, sys, time, multibox, timm, torch._dynamo
from multibox.training import checkpoint, session
from torch.distributed import run

def train(data, out):
    logging.basicConfig(level=logging.INFO, force=True)
    save = checkpoint.save_with_graph
    # The delay makes the other rank finish long before the model is saved.
    checkpoint.save_with_graph = lambda *args, **kwargs: (time.sleep(1), save(*args, **kwargs))
    assert multibox.train(data, out=out, minutes=0.03, **{TINY_OPTIONS}).finished

if __name__ == "__main__":
    config, *_ = run.config_from_args(run.parse_args([*sys.argv[3:], __file__]))
    run.elastic_launch(config, train)(*sys.argv[1:3])
"""


@pytest.mark.slow
def test_two_ranks_share_a_timed_run_and_both_return_it_finished(shapes, tmp_path):
    (program := tmp_path / "program.py").write_text(TWO_RANK_PROGRAM)
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options += ["--local-addr=127.0.0.1", f"--start-method={START_METHOD}"]
    process = subprocess.run(
        [sys.executable, program, shapes, tmp_path / "run", *options],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("2 processes") == 1
    assert Run(tmp_path / "run").score.images == 6
    assert len(list(tmp_path.glob("run/events.*"))) == 1
