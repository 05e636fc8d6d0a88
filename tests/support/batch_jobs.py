"""`octavo batch` in a process of its own, on a job that can be disturbed."""

import subprocess
import sys
from contextlib import contextmanager

ROWS = [{"id": index, "prompt": f"Row {index}"} for index in range(200)]
# Few rows at once, so that the job lasts long enough to be disturbed.
FLAGS = ["--max-tokens", "12", "--ignore-eos", "--logprobs", "0", "--max-num-seqs", "1"]


@contextmanager
def start(model, *arguments, **options):
    command = [sys.executable, "-m", "octavo", "batch", "--model", model, "--json", *FLAGS]
    command += arguments
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()  # or a test that timed out would wait for it


def num_saved(folder):
    return len(list(folder.glob("out.jsonl.octavo/results/*.arrow")))
