"""torch_npu's operators in plain float64. Each asserts the vendor's documented contract, and keeps its traps."""

from collections import Counter
from itertools import pairwise

import torch

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
UNLIMITED = 2**31 - 1
calls = Counter()


def _hidden(mask, mode, before, after, queries, keys):
    if mask is None:
        return torch.zeros(queries, keys, dtype=torch.bool)  # the mode is ignored
    assert mask.dtype in (torch.bool, torch.uint8) and mask.is_contiguous()
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    if mode in (0, 1):
        assert mask.shape[-2:] == (queries, keys)
        return mask.bool() | ((distance < -before) | (distance > after) if mode == 0 else False)
    assert mode in (2, 3, 4) and torch.equal(mask.bool(), torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    distance = distance - (0 if mode == 2 else keys - queries)
    return (distance < -before) | (distance > after) if mode == 4 else distance > 0


def _attention(query, key, value, scale, hidden, keep=1.0):
    assert query.dtype == key.dtype == value.dtype and query.size(1) % key.size(1) == 0
    assert not hidden.all(-1).any(), "a fully hidden row"
    key, value = (part.double().repeat_interleave(query.size(1) // key.size(1), 1) for part in (key, value))
    weights = (query.double() @ key.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
    return (torch.nn.functional.dropout(weights, 1 - keep) @ value).to(query.dtype)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, keep_prob=1.0, pre_tockens=UNLIMITED,
    next_tockens=UNLIMITED, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    calls[f"fusion_attention {input_layout}"] += 1
    assert query.dtype in FLOATS and value.size(-1) <= key.size(-1) == query.size(-1) <= 768
    assert head_num == query.size(1) <= 256 and 0 < keep_prob <= 1

    def one(query, key, value):
        hidden = _hidden(atten_mask, sparse_mode, pre_tockens, next_tockens, query.size(2), key.size(2))
        return _attention(query, key, value, scale, hidden, keep_prob)

    if input_layout == "BNSD":
        if atten_mask is not None and atten_mask.dim() == 4:
            assert atten_mask.shape[:2] in ((1, 1), (len(query), 1), (len(query), head_num))
        output = one(query, key, value)
    else:
        assert input_layout == "TND" and len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024
        assert (actual_seq_qlen[-1], actual_seq_kvlen[-1]) == (len(query), len(key)) and actual_seq_qlen[0] > 0
        sizes = [[end - start for start, end in pairwise([0, *ends])] for ends in (actual_seq_qlen, actual_seq_kvlen)]
        sequences = zip(query.split(sizes[0]), key.split(sizes[1]), value.split(sizes[1]), strict=True)
        output = torch.cat(
            [one(*(part.transpose(0, 1)[None] for part in parts))[0].transpose(0, 1) for parts in sequences]
        )
    return output, None, None, None, 0, 0, 0


def npu_fused_infer_attention_score(
    query, key, value, *, atten_mask=None, num_heads=1, scale=1.0, pre_tokens=UNLIMITED, next_tokens=UNLIMITED,
    input_layout="BSH", num_key_value_heads=0, sparse_mode=0,
):  # fmt: skip
    calls["infer_attention"] += 1
    batch, heads, queries, width = query.shape
    assert input_layout == "BNSD" and query.dtype in HALF and all(part.is_contiguous() for part in (query, key, value))
    assert (num_heads, num_key_value_heads or num_heads) == (heads, key.size(1)) and heads // key.size(1) <= 64
    assert width == value.size(-1) <= 512 and (queries == 1 or width % 16 == 0)
    if atten_mask is not None and atten_mask.dim() == 4:
        assert atten_mask.shape[:2] == (batch, 1) or (queries > 1 and atten_mask.shape[:2] == (1, 1))
    if queries == 1:
        sparse_mode = 1  # whatever was asked
    with torch.no_grad():  # it has no backward
        hidden = _hidden(atten_mask, sparse_mode, pre_tokens, next_tokens, queries, key.size(2))
        return _attention(query, key, value, scale, hidden), None


def npu_rms_norm(x, gamma, epsilon=1e-6):
    calls["rms_norm"] += 1
    assert x.dtype == gamma.dtype and x.dtype in FLOATS and 2 <= x.dim() <= 8
    inverse = (x.double().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * gamma).to(x.dtype), inverse.float()
