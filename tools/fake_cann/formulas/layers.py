"""The operators of a layer other than attention, in float64."""

from itertools import pairwise

import torch

from fake_cann.formulas.contract import one_dtype, require


def npu_rms_norm(self, gamma, epsilon=1e-6):
    one_dtype([self, gamma])
    require(2 <= self.dim() <= 8, "2 to 8 dimensions")
    require(gamma.dim() and self.shape[-gamma.dim() :] == gamma.shape, "gamma has the input's last dimensions")
    x = self.double()
    inverse = (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (x * inverse * gamma).to(self.dtype).contiguous(), inverse.detach().float()


def npu_rms_norm_backward(dy, self, gamma, rstd):
    dy, normalized = dy.double(), self.double() * rstd
    along = (dy * gamma * normalized).mean(list(range(-gamma.dim(), 0)), keepdim=True)
    return (dy * gamma - normalized * along) * rstd, (dy * normalized).reshape(-1, *gamma.shape).sum(0)


def _rotary_layouts(x, table, is_half):
    """The layouts under which the table has a shape that the operator takes."""
    kept = ("SD", "BSD", "BNSD") if is_half else ("SD",)
    for layout in ("BNSD", "BSND", "SBND"):
        sizes = dict(zip(layout, x.shape, strict=True))
        if any(table.shape == tuple(sizes[axis] if axis in axes else 1 for axis in layout) for axes in kept):
            yield layout, sizes["B"], sizes["N"]


def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    one_dtype([self, r1, r2])
    require(rotary_mode in ("half", "interleave"), "mode half or interleave")
    require(self.dim() == r1.dim() == 4 and r1.shape == r2.shape, "4-D tensors, with cos and sin of one shape")
    width, is_half = self.size(-1), rotary_mode == "half"
    require(width % 2 == 0 and width < 896, "D is even and below 896")
    require(max(r1.abs().max(), r2.abs().max()) <= 1, "cos and sin lie in [-1, 1]")
    layouts = list(_rotary_layouts(self, r1, is_half))
    require(layouts, f"cos of {tuple(r1.shape)} does not go with {tuple(self.shape)} in mode {rotary_mode}")
    layouts = [(name, b, n) for name, b, n in layouts if (max(b, n) if is_half else b * n) < 1000]
    require(layouts, "B and N below 1000" if is_half else "B * N below 1000")
    if r1.requires_grad or r2.requires_grad:
        require(any(b * n <= 1024 for _, b, n in layouts), "B * N at most 1024 for the gradients of cos and sin")
    is_aligned = width * self.element_size() % 32 == 0
    require(not is_half or is_aligned or any(name != "BNSD" for name, *_ in layouts), "in BNSD, D is 32-byte aligned")
    x = self.double()
    if is_half:
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    else:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (x * r1 + turned * r2).to(self.dtype).contiguous()


def npu_swiglu(self, dim=-1):
    one_dtype([self])
    require(1 <= self.dim() <= 8 and self.size(dim) % 2 == 0, "1 to 8 dimensions, and an even one to split")
    gate, up = self.double().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(self.dtype).contiguous()


def _is_transposed(matrix):
    return not matrix.is_contiguous() and matrix.mT.is_contiguous()


def _group_sizes(group_list, group_list_type, total):
    require(group_list is not None and group_list.dtype == torch.int64 and group_list.dim() == 1, "an int64 group_list")
    require(len(group_list) <= 1024, "at most 1,024 groups")
    require(
        group_list_type == 0 or (group_list_type == 1 and len(group_list) > 1), "ends (0), or two or more counts (1)"
    )
    counts = group_list.tolist()
    counts = counts if group_list_type else [end - start for start, end in pairwise([0, *counts])]
    require(min(counts) >= 0 and sum(counts) == total, "the groups cover x exactly")
    return counts


def npu_grouped_matmul(x, weight, group_list=None, split_item=0, group_type=None, group_list_type=0):
    require(
        split_item in (2, 3) and group_type in (0, 2), "split_item 2 or 3, group_type 0 or 2; no other is simulated"
    )
    require(len(x) == 1 and x[0].dim() == 2, "one 2-D x")
    (x,) = x
    one_dtype([x, *weight])
    if group_type == 2:
        return [_grouped_along_k(x, weight, _group_sizes(group_list, group_list_type, x.size(1)))]
    require(not _is_transposed(x), "x is not transposed")
    if len(weight) == 1 and weight[0].dim() == 3:
        matrices = weight[0].unbind()
    else:
        matrices = weight
        require(len(weight) <= 128 and all(one.dim() == 2 for one in weight), "one 3-D weight, or up to 128 2-D ones")
        require(len(weight) == 1 or x.dtype != torch.float32, "float32 only with one weight tensor")
        require(len(set(map(_is_transposed, weight))) == 1, "all weights are transposed, or none")
    require({one.shape for one in matrices} == {(x.size(1), matrices[0].size(1))}, "every weight is [K, N]")
    require(max(matrices[0].shape) < 65536, "K and N below 65,536")
    counts = _group_sizes(group_list, group_list_type, len(x))
    require(len(counts) == len(matrices), "group_list has a number for each weight")
    products = [part.double() @ one.double() for part, one in zip(x.split(counts), matrices, strict=True)]
    return [torch.cat(products).to(x.dtype)]


def _grouped_along_k(x, weight, counts):
    """[M, K] times [K, N] gives [groups, M, N], as for the gradient of the experts' weights."""
    require(len(weight) == 1 and weight[0].dim() == 2 and len(weight[0]) == x.size(1), "one weight, of [K, N]")
    require(x.mT.is_contiguous() and not _is_transposed(weight[0]), "x is transposed, and the weight is not")
    require(max(len(x), weight[0].size(1)) < 65536, "M and N below 65,536")
    pairs = zip(x.double().split(counts, 1), weight[0].double().split(counts), strict=True)
    return torch.stack([left @ right for left, right in pairs]).to(x.dtype)


def npu_moe_token_permute(tokens, indices):
    """The second result gives, for each entry of ``indices``, the row of the first that holds its token."""
    require(tokens.dtype == torch.bfloat16, "bfloat16 tokens, the only dtype that every release documents")
    require(tokens.dim() == 2 and indices.dim() in (1, 2) and len(indices) == len(tokens), "indices for each token")
    require(indices.dtype in (torch.int32, torch.int64), "int32 or int64 indices")
    top_k, limit = indices.size(1) if indices.dim() == 2 else 1, 2**24 - 1
    require(top_k <= 512 and indices.numel() < limit, "topK at most 512, and under 16,777,215 indices")
    require(((indices >= 0) & (indices < limit)).all(), "indices in [0, 16,777,215)")
    order = indices.flatten().argsort(stable=True)
    return tokens[order // top_k], order.argsort().int()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    require(permuted_tokens.dtype == torch.bfloat16, "bfloat16 tokens, the only dtype that every release documents")
    require(permuted_tokens.dim() == 2 and sorted_indices.dtype == torch.int32, "2-D tokens and int32 sorted_indices")
    rows = torch.arange(len(permuted_tokens), dtype=torch.int32)
    require(torch.equal(sorted_indices.sort().values, rows), "sorted_indices names each row once")
    gathered = permuted_tokens[sorted_indices]
    if probs is None:
        return gathered
    one_dtype([permuted_tokens, probs])
    require(probs.dim() == 2 and probs.numel() == len(rows) and probs.size(1) <= 512, "probs of [tokens, topK <= 512]")
    return (gathered.double().unflatten(0, probs.shape) * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def npu_moe_token_unpermute_for_training(permuted_tokens, sorted_indices, probs=None):
    """torch_npu also returns the rows that its backward will need."""
    return npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs), None
