"""The attention mask of samples that hold several documents, as a deferred tensor."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from autopatch.kernels import devices
from autopatch.kernels.attention import Packing
from autopatch.kernels.deferred import Deferred, shaped

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten
Lengths = tuple[tuple[int, ...], ...]  # for each sample, the length of each of its documents


class DocumentMask(Deferred):
    """Is True where a key is later than its query, or in another document.

    It is [batch, 1, seq, seq], or [1, seq, seq] for one sample. Attention reads ``lengths`` alone. Any other code that
    reads the mask gets the square that Megatron would have built.
    """

    lengths: Lengths

    @property
    def packing(self) -> Packing:
        """Locates the documents among the batch's tokens, with one sample after another."""
        return Packing.from_edges([0, *accumulate(length for sample in self.lengths for length in sample)])

    def document_ids(self) -> Tensor:
        """Returns each token's document number within its sample, as [batch, seq]."""
        if self.is_pending:
            return _ids(self.lengths, self.device)
        # The square may have been edited. A document starts wherever a token cannot see the one before it.
        return F.pad(self.diagonal(-1, -2, -1).flatten(0, -2).int(), (1, 0)).cumsum(1)

    def defer(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        if operator is aten._to_copy.default and kwargs.get("dtype") in (None, torch.bool):
            return document_mask(self.lengths, kwargs.get("device") or self.device, self.dim())
        if isinstance(result := super().defer(operator, args, kwargs), DocumentMask):
            result.lengths = self.lengths
        return result

    def copy_for_check(self) -> Tensor:
        return document_mask(self.lengths, self.device, self.dim()) if self.is_pending else super().copy_for_check()

    def pin_memory(self, *args: Any, **kwargs: Any) -> Tensor:
        return self if self.is_pending else self.plain().pin_memory(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_pending:  # as it is on its way from a data loader's worker
            return document_mask, (self.lengths, self.device, self.dim())
        return super().__reduce_ex__(protocol)


def document_mask(lengths: Lengths, device: torch.device, dims: int = 4) -> DocumentMask:
    seq_len = sum(lengths[0])
    form = shaped(*(len(lengths), 1, seq_len, seq_len)[-dims:], dtype=torch.bool)
    mask = DocumentMask(form, device, partial(_square, lengths, device, form.shape))
    mask.lengths = lengths
    return mask


def lengths_of(mask: object) -> Lengths | None:
    """Returns the documents of a mask that nothing has read, and so that nothing can have changed, or else None."""
    return mask.lengths if isinstance(mask, DocumentMask) and mask.is_pending else None


def _ids(lengths: Lengths, device: torch.device) -> Tensor:
    ids = torch.stack([torch.repeat_interleave(torch.tensor(sample, device="cpu")) for sample in lengths])
    return ids if device.type == "cpu" else devices.from_host(ids, device)


def _square(lengths: Lengths, device: torch.device, shape: torch.Size) -> Tensor:
    ids = _ids(lengths, device)
    return (ids[:, :, None] == ids[:, None]).tril_().logical_not_().view(shape)


def _collate(samples: list[Tensor], **_: Any) -> Tensor:
    each = [lengths for sample in samples if sample.dim() == 3 and (lengths := lengths_of(sample))]
    if len(each) < len(samples) or len({sample.shape for sample in samples}) > 1:
        return torch.stack(samples)
    return document_mask(tuple(lengths[0] for lengths in each), samples[0].device)


default_collate_fn_map[DocumentMask] = _collate
