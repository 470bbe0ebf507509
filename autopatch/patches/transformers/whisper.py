"""Computes Whisper's log-mel features with NumPy, without ``torch.stft``."""

from __future__ import annotations

from functools import wraps
from typing import Any

import numpy as np

from autopatch.base.types import Function


def by_numpy(original: Function) -> Function:
    @wraps(original)
    def extract(self: Any, waveform: Any, device: Any = "cpu") -> Any:
        # transformers' NumPy path takes only a batch, and refuses any other device. Both paths return arrays.
        features = self._np_extract_fbank_features(np.atleast_2d(waveform), "cpu").astype(np.float32, copy=False)
        return features[0] if np.ndim(waveform) == 1 else features

    return extract
