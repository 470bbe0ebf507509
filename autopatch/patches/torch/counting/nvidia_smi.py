"""Is the nvidia-smi that a script's commands get. It lists the chosen devices, and answers ``--query-gpu``.

It runs as a program of its own, so that asking every NPU for its memory starts none in the training process, which
may yet choose its cards.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any, NoReturn

FACTS = "_AUTOPATCH_NVIDIA_SMI"  # holds CUDA's version and, on the CPU, the devices
_UNITS = {"memory.total": "MiB", "memory.used": "MiB", "memory.free": "MiB", "utilization.gpu": "%"}
_SYNONYMS = {"gpu_name": "name", "gpu_uuid": "uuid"}
_NOT_AVAILABLE = "[N/A]"  # as nvidia-smi shows a field that a card does not support


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        served = "no arguments, -L, and --query-gpu with --format=csv and --id"
        self.exit(2, f'autopatch: rule "device-runtime.nvidia-smi": {message}. Its nvidia-smi takes only {served}.\n')


def _npus() -> list[Any]:
    import torch
    import torch_npu  # noqa: F401

    npu: Any = torch.npu  # type: ignore[attr-defined]

    def utilization(index: int) -> int | None:
        try:
            return int(npu.utilization(index))
        except RuntimeError:  # not every driver reports it
            return None

    return [[npu.get_device_name(i), *npu.mem_get_info(i), utilization(i)] for i in range(npu.device_count())]


def _fields(index: int, count: int, name: str, free: int, total: int, utilization: int | None) -> dict[str, Any]:
    return {
        "index": index,
        "count": count,
        "name": name,
        "uuid": f"GPU-00000000-0000-0000-0000-{index:012d}",
        "compute_cap": "8.0",
        "memory.total": total >> 20,
        "memory.used": (total >> 20) - (free >> 20),
        "memory.free": free >> 20,
        "utilization.gpu": utilization,
    }


def _csv(devices: list[dict[str, Any]], query: str, style: list[str]) -> list[str]:
    names = [_SYNONYMS.get(name, name) for name in query.replace(" ", "").split(",")]

    def cell(device: dict[str, Any], name: str) -> str:
        if device.get(name) is None:
            return _NOT_AVAILABLE
        return f"{device[name]} {_UNITS[name]}" if name in _UNITS and "nounits" not in style else str(device[name])

    header = ", ".join(f"{name} [{_UNITS[name]}]" if name in _UNITS else name for name in names)
    rows = [", ".join(cell(device, name) for name in names) for device in devices]
    return rows if "noheader" in style else [header, *rows]


def main() -> None:
    parser = _Parser(prog="nvidia-smi", allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="csv")
    options, facts = parser.parse_args(), json.loads(os.environ[FACTS])
    found = facts.get("devices") or _npus()
    devices = [_fields(index, len(found), *device) for index, device in enumerate(found)]
    if options.id is not None:
        devices = [device for device in devices if str(device["index"]) in options.id.split(",")]
        if not devices:
            parser.error(f"there is no device {options.id}")
    if options.list_gpus:
        lines = [f"GPU {device['index']}: {device['name']} (UUID: {device['uuid']})" for device in devices]
    elif options.query_gpu:
        lines = _csv(devices, options.query_gpu, options.format.replace(" ", "").split(","))
    else:
        title = f"autopatch answers for nvidia-smi. CUDA Version: {facts['cuda_version']}"
        lines = [title, *_csv(devices, "index,name,memory.used,memory.total,utilization.gpu", [])]
    sys.stdout.write("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
