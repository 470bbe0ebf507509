"""torch's operators that do not simply run the CPU's kernel."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _histc(self, bins=100, min=0, max=0):
    """Accelerators count integers too, and the CPU does not."""
    return torch.histc(self.cpu().double(), bins, min, max).to(self.device, self.dtype)


def _native_dropout(input, p, train):
    """The CPU's kernel takes no generator, and would draw from the host's."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return input * kept * (1 / (1 - p) if p < 1 else 0.0), kept


def register():
    _library.impl("histc", _histc, "PrivateUse1")
    _library.impl("native_dropout", _native_dropout, "PrivateUse1")
    _library.impl("record_stream", lambda self, stream: None, "PrivateUse1")
    # Without this, Module.to() makes new parameters, and tied weights come apart.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)


def _can_swap_data(self, other):
    return all(part.device.type in ("cpu", "npu") and part.layout == torch.strided for part in (self, other))
