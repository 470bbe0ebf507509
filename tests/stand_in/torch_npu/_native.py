"""Compiles native/ once for each torch and each change to it, and loads the result."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "native"
BUILD = Path(__file__).resolve().parents[3] / "build/stand_in"


def _library():
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    library = BUILD / f"{torch.__version__}-{hashlib.sha256(sources).hexdigest()[:16]}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # ranks start together
        if not library.exists():
            home, partial = Path(torch.__file__).parent, library.with_suffix(".partial")
            options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include", f"-L{home}/lib"]
            command = ["g++", *options, SOURCES / "device.cpp", "-lc10", "-ltorch_cpu", "-o", partial]
            subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
            os.replace(partial, library)
    return library


def start(device_count):
    ctypes.CDLL(str(_library())).start(device_count)
