"""The time of ``autopatch doctor``, against that of plain Python importing the libraries. The sides take turns."""

import json
import statistics
import subprocess
import sys
import time

ROUNDS = 5
DOCTOR = [sys.executable, "-m", "autopatch", "doctor", "--json"]
LIBRARIES = "import torch, transformers, accelerate, datasets, megatron.core"
# transformers imports almost nothing until a name is used.
SIDES = {
    "doctor": DOCTOR,
    "importing the libraries": [sys.executable, "-c", LIBRARIES],
    "the same, with Trainer": [sys.executable, "-c", f"{LIBRARIES}; transformers.Trainer"],
}


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True, timeout=600)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(json.loads(subprocess.run(DOCTOR, capture_output=True, timeout=600).stdout)["versions"])
    rounds = [{name: seconds(command) for name, command in SIDES.items()} for _ in range(ROUNDS)]
    for name in SIDES:
        ratio = statistics.median(times["doctor"] / times[name] for times in rounds)
        print(f"{name}: {statistics.median(times[name] for times in rounds):.1f} s; doctor takes {ratio:.2f}x as long")
