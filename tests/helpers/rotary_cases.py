"""Rotary embeddings as complex products, and a package that lays its operator out as MindSpeed does."""

import sys
from pathlib import Path

import numpy as np


def cases():
    rng = np.random.default_rng(0)
    for mode in (0, 1):
        x, angles = rng.normal(size=(2, 3, 5, 8)).astype(np.float32), rng.normal(size=(1, 1, 5, 4))
        first, second = (slice(0, None, 2), slice(1, None, 2)) if mode else (slice(4), slice(4, None))
        turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
        expected, wide = np.empty(x.shape), np.empty((1, 1, 5, 8))
        expected[..., first], expected[..., second] = turned.real, turned.imag
        wide[..., first] = wide[..., second] = angles
        yield x, np.cos(wide).astype(np.float32), np.sin(wide).astype(np.float32), mode, expected


def mindspeed_operator():
    """MindSpeed does not import without torch_npu and CANN."""
    module = Path("mindspeed/ops/npu_rotary_position_embedding.py")
    module.parent.mkdir(parents=True, exist_ok=True)
    module.write_text("def npu_rotary_position_embedding(x, cos, sin, mode=0):\n    raise RuntimeError('needs CANN')\n")
    sys.path.insert(0, str(Path.cwd()))
    from mindspeed.ops.npu_rotary_position_embedding import npu_rotary_position_embedding

    return npu_rotary_position_embedding
