"""The time of ``autopatch doctor``, against that of plain Python importing the libraries. The sides take turns."""

import argparse
import statistics
import subprocess
import sys
import time

from rows import duration, header, row

DOCTOR = [sys.executable, "-m", "autopatch", "doctor", "--json"]
LIBRARIES = "import torch, transformers, accelerate, datasets, megatron.core"
# transformers imports almost nothing until a name is used.
SIDES = {
    "`autopatch doctor`": DOCTOR,
    "Importing the libraries": [sys.executable, "-c", LIBRARIES],
    "Importing the libraries and `Trainer`": [sys.executable, "-c", f"{LIBRARIES}; transformers.Trainer"],
}


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True, timeout=600)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    count = parser.parse_args().rounds
    seconds(DOCTOR)  # fills the caches of bytecode and of files
    rounds = [{name: seconds(command) for name, command in SIDES.items()} for _ in range(count)]
    header("Command", "Time", "Doctor's time as a multiple of it")
    for name, command in SIDES.items():
        ratio = statistics.median(times["`autopatch doctor`"] / times[name] for times in rounds)
        time_taken = duration(statistics.median(times[name] for times in rounds))
        row(name, time_taken, "" if command is DOCTOR else f"{ratio:.2f}x")
