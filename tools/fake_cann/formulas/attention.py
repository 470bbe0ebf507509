"""The two attention operators in float64. Their traps are kept: a scale of 1, True hides, and modes are ignored."""

import os
import re
from itertools import pairwise

import torch

from fake_cann import operators
from fake_cann.formulas.contract import HALF, one_dtype, require

UNLIMITED = 2**31 - 1


def _hidden(mask, mode, before, after, query, key):
    """Which keys each query does not see. Tensors are BNSD."""
    queries, keys = query.size(2), key.size(2)
    require(mode in range(5), "sparse_mode 0 to 4; the others are not simulated")
    if mask is None:
        return query.new_zeros(queries, keys, dtype=torch.bool)  # whatever the mode
    require(mask.dtype in (torch.bool, torch.uint8) and mask.is_contiguous(), "a contiguous bool or uint8 mask")
    distance = torch.arange(keys, device=key.device) - torch.arange(queries, device=key.device)[:, None]
    if mode in (0, 1):
        require(mask.shape[-2:] == (queries, keys), f"a mask of {queries} by {keys}, not {tuple(mask.shape)}")
        return mask.bool() | ((distance < -before) | (distance > after) if mode == 0 else False)
    compressed = torch.ones(2048, 2048, dtype=torch.bool).triu_(1)
    require(torch.equal(mask.cpu().bool(), compressed), "sparse modes 2 to 4 take triu(ones(2048, 2048), 1)")
    require(mode != 4 or before + after >= 0, "a band that is not empty")
    distance = distance - (0 if mode == 2 else keys - queries)
    return (distance < -before) | (distance > after) if mode == 4 else distance > 0


def _attend(query, key, value, scale, hidden, keep=1.0, sink=None, inner_precise=0, saved=()):
    """Gives the output, and each row's largest score and sum of exponentials.

    The gradient operator passes these three as ``saved``. The output's derivative is then what a card computes from
    them, even if they are not those of this call: a ring gives it the ones over all its blocks.
    """
    require(len(query) == len(key) and key.shape[:3] == value.shape[:3], "one batch size, and a value for each key")
    require(query.size(1) % key.size(1) == 0, "query heads are a multiple of key heads")
    blank = hidden.all(-1, keepdim=True)
    require(inner_precise == 2 or not blank.any(), "no fully hidden row, unless inner_precise is 2")
    key, value = (part.double().repeat_interleave(query.size(1) // key.size(1), 1) for part in (key, value))
    scores = (query.double() @ key.mT * scale).masked_fill(hidden & ~blank, -torch.inf)
    if sink is not None:
        scores = torch.cat([scores, sink.double().view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    largest = scores.detach().amax(-1, keepdim=True)
    total = (scores.detach() - largest).exp().sum(-1, keepdim=True)
    if saved:
        require(saved[0].shape == (*query.shape[:3], value.size(3)), "attention_in has the output's shape")
        for rows in saved[1:]:
            require(
                rows.dtype == torch.float32 and rows.shape == (*query.shape[:3], 8), "float32 statistics, [B,N,S,8]"
            )
            require(torch.allclose(rows, rows[..., :1], 0, 0, equal_nan=True), "8 copies of each statistic")
        largest, total = (rows[..., :1].double() for rows in saved[1:])
    weights = (scores - largest).exp() / total
    output = torch.nn.functional.dropout(weights[..., : key.size(2)].contiguous(), 1 - keep) @ value
    if saved:  # this term's derivative stands for that of the softmax's sum
        output = output - weights.sum(-1, keepdim=True) * saved[0].double()
    return output.masked_fill(blank, 0).to(query.dtype), *(row.float().repeat(1, 1, 1, 8) for row in (largest, total))


def _lengths(ends, tokens):
    require(ends and len(ends) <= 1024, "TND takes the ends of 1 to 1,024 sequences")
    lengths = [end - start for start, end in pairwise([0, *ends])]
    require(ends[0] > 0 and ends[-1] == tokens and min(lengths) >= 0, "cumulative lengths with no leading 0")
    return lengths


def npu_fusion_attention(
    query, key, value, head_num, input_layout, atten_mask=None, scale=1.0, keep_prob=1.0, pre_tockens=UNLIMITED,
    next_tockens=UNLIMITED, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0, sink=None, inner_precise=0,
    attention_in=None, softmax_max=None, softmax_sum=None, numels=None,
):  # fmt: skip
    require(input_layout in ("BNSD", "BSND", "TND"), "layout BNSD, BSND or TND; the others are not simulated")
    parts, mask = (query, key, value), atten_mask
    one_dtype(parts)
    require(all(part.dim() == len(input_layout) and part.numel() for part in parts), f"{input_layout}, and not empty")
    require(value.size(-1) <= key.size(-1) == query.size(-1) <= 768, "Dv <= Dk == Dq <= 768")
    require(head_num == query.size(input_layout.index("N")) <= 256, "head_num is the query's N, at most 256")
    require(0 < keep_prob <= 1, "0 < keep_prob <= 1")
    is_forward = not query.requires_grad  # the gradient's formula calls this one again
    operators[f"npu_fusion_attention {input_layout}"] += is_forward
    if sink is not None:
        require(
            [*map(int, re.findall(r"\d+", os.environ.get("FAKE_NPU_CANN", "8.5"))[:2])] >= [8, 5],
            "a sink needs CANN 8.5",
        )
        require(sink.dtype == torch.float32 and sink.shape == (head_num,), "a sink is float32 [head_num]")
        operators["npu_fusion_attention sink"] += is_forward

    saved = () if is_forward else (attention_in, softmax_max, softmax_sum)
    require(all(part is not None for part in saved), "a gradient takes attention_in, softmax_max and softmax_sum")
    require(is_forward or attention_in.dtype == query.dtype, "attention_in has the query's dtype")
    if keep_prob < 1 and numels is not None and input_layout != "TND":
        scores = query.shape[:3].numel() * key.size(input_layout.index("S"))
        require(numels == scores, f"numels is the forward's {scores}, which sizes the dropout mask, not {numels}")

    def attend(query, key, value, mask, saved):
        hidden = _hidden(mask, sparse_mode, pre_tockens, next_tockens, query, key)
        return _attend(query, key, value, scale, hidden, keep_prob, sink, inner_precise, saved)

    if input_layout == "TND":
        queries, keys = _lengths(actual_seq_qlen, len(query)), _lengths(actual_seq_kvlen, len(key))
        require(len(queries) == len(keys), "as many sequences of keys as of queries")
        is_whole = mask is not None and sparse_mode in (0, 1)
        require(not is_whole or mask.shape == (max(queries), max(keys)), "a TND mask is [longest query, longest key]")
        results = []
        pieces = query.split(queries), key.split(keys), value.split(keys), *(part.split(queries) for part in saved)
        for one in zip(*pieces, strict=True):
            if len(one[0]):
                corner = mask[: len(one[0]), : len(one[1])].contiguous() if is_whole else mask
                by_head = [part.transpose(0, 1)[None] for part in one]
                results.append(attend(*by_head[:3], corner, by_head[3:]))
        output, largest, total = (torch.cat(pieces, 2)[0].transpose(0, 1) for pieces in zip(*results, strict=True))
    else:
        leading = ((), (1, 1), (len(query), 1), (len(query), head_num))
        require(mask is None or mask.shape[:-2] in leading, "a mask is SS, 11SS, B1SS or BNSS")
        heads = input_layout.index("N")
        saved = saved and (attention_in.transpose(1, heads), softmax_max, softmax_sum)
        output, largest, total = attend(*(part.transpose(1, heads) for part in parts), mask, saved)
        output = output.transpose(1, heads)
    return output.contiguous(), largest, total


def npu_fused_infer_attention_score(
    query, key, value, atten_mask=None, num_heads=1, scale=1.0, pre_tokens=UNLIMITED, next_tokens=UNLIMITED,
    input_layout="BSH", num_key_value_heads=0, sparse_mode=0, inner_precise=0,
):  # fmt: skip
    require(input_layout in ("BNSD", "BSND"), "layout BNSD or BSND; the others are not simulated")
    parts, axis = (query, key, value), input_layout.index("N")
    one_dtype(parts, HALF)
    require(all(part.dim() == 4 and part.is_contiguous() for part in parts), "contiguous 4-D tensors")
    query, key, value = (part.transpose(1, axis) for part in parts)
    batch, heads, queries, width = query.shape
    require((num_heads, num_key_value_heads or num_heads) == (heads, key.size(1)), "the tensors' numbers of heads")
    require(heads <= 256, "at most 256 heads")
    require(heads // key.size(1) <= 64, "at most 64 query heads for a key head")
    require(width == key.size(-1) == value.size(-1) <= 512, "one D, at most 512")
    require(queries == 1 or width % 16 == 0, "a prefill's D is a multiple of 16")
    leading = ((batch, 1),) if queries == 1 else ((), (1, 1), (batch, 1))
    require(atten_mask is None or atten_mask.shape[:-2] in leading, "a mask is B1SS, or for a prefill SS or 11SS")
    mode = 1 if queries == 1 else sparse_mode  # whatever was asked
    hidden = _hidden(atten_mask, mode, pre_tokens, next_tokens, query, key)
    return (_attend(query, key, value, scale, hidden, inner_precise=inner_precise)[0].transpose(1, axis),)
