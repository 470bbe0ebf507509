"""What MindSpeed and MindSpeed-LLM compute for their flags, as float64 formulas. It reads no flag and no config."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

HEADS = 4


def frequencies(size, base=10000):
    return base ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)


def llama3(size, factor, low, high, length):
    plain = frequencies(size)
    wavelength = 2 * math.pi / plain
    smooth = (length / wavelength - low) / (high - low)
    between = (1 - smooth) * plain / factor + smooth * plain
    return torch.where(
        wavelength < length / high, plain, torch.where(wavelength > length / low, plain / factor, between)
    )


def yarn(size, factor, length, fast=32, slow=1):
    low, high = (size * math.log(length / (turns * 2 * math.pi)) / (2 * math.log(10000)) for turns in (fast, slow))
    low, high = max(math.floor(low), 0), min(math.ceil(high), size - 1)
    ramp = ((torch.arange(size // 2) - low) / (high - low)).clamp(0, 1)
    return frequencies(size) / factor * ramp + frequencies(size) * (1 - ramp)


def magnitude(factor, mscale):
    return 0.1 * mscale * math.log(factor) + 1


def best(scores, count):
    return torch.zeros_like(scores).scatter(-1, scores.topk(count).indices, 1.0)


def summing_to_one(weights):
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-20)


def balance(scores, routes, count):
    """Is the Switch Transformer's loss over the first dimension, averaged over any dimension between."""
    return (routes.mean(0) * scores.mean(0)).sum(-1).mean() * scores.size(-1) / count


# A router takes logits as [seq, batch, experts] and the bias, and returns the weights and its loss.


def softmax_router(count=2, normalize=True, scale=1.0, loss=0.0, biased=False):
    def route(logits, bias):
        scores = logits.softmax(-1)
        routes = best(scores + bias if biased else scores, count)
        weights = summing_to_one(scores * routes) if normalize else scores * routes
        return weights * scale, loss * balance(scores.flatten(0, 1), routes.flatten(0, 1), count)

    return route


def deepseek_v3_router(groups, best_groups, scale, loss, per_sequence):
    def route(logits, bias):
        scores = logits.sigmoid()
        steered = (scores + bias).unflatten(-1, (groups, -1))
        allowed = best(steered.topk(2 // best_groups).values.sum(-1), best_groups)
        routes = best(steered.masked_fill(allowed[..., None] == 0, -math.inf).flatten(-2), 2)
        parts = [part if per_sequence else part.flatten(0, 1) for part in (summing_to_one(scores), routes)]
        return summing_to_one(scores * routes) * scale, loss * balance(*parts, 2)

    return route


def deepseek_v2_router(count, groups, best_groups, scale, losses):
    def route(logits, _bias):
        scores = logits.softmax(-1)[:, 0]
        allowed = best(scores.view(len(scores), groups, -1).max(-1).values, best_groups)
        routes = best(scores * allowed.repeat_interleave(scores.size(1) // groups, 1), count)
        load, share = routes.mean(0) * scores.size(1) / count, scores.mean(0)
        group_share = share.view(groups, -1).sum(1)
        traffic = (routes.view(len(scores), groups, -1).sum(-1) > 0).double().mean(0) * groups / best_groups
        each = (load @ share, load.view(groups, -1).mean(1) @ group_share, traffic @ group_share)
        weights = scores * routes * scale if scale else summing_to_one(scores * routes)
        return weights[:, None], sum(weight * loss for weight, loss in zip(losses, each, strict=True))

    return route


def capacity_router(factor, loss):
    def route(logits, bias):
        weights, balancing = softmax_router(loss=loss)(logits, bias)
        flat = weights.flatten(0, 1)
        kept = best(flat.T, math.ceil(2 * len(flat) / flat.size(1) * factor)).T
        assert (flat * (1 - kept)).any(), "no token is dropped"
        return (flat * kept).view_as(weights), balancing

    return route


def gshard_router(factor, ranks=1):
    def one_rank(scores):
        room, routes = [max(math.ceil(2 * len(scores) / scores.size(1) * factor), 4)] * scores.size(1), scores * 0
        routes = routes.detach()
        for choices in scores.topk(2).indices.T.tolist():
            for token, expert in enumerate(choices):
                routes[token, expert] = room[expert] > 0
                room[expert] -= 1
        assert min(room) < 0, "no token is dropped"
        return summing_to_one(scores * routes)

    def route(logits, _bias):
        return torch.cat([one_rank(part) for part in logits.softmax(-1).flatten(0, 1).chunk(ranks)]).view_as(logits), 0

    return route


def fixed_router(logits, bias):
    weights, _ = softmax_router()(logits, bias)
    turns = torch.arange(2 * logits[..., 0].numel()).view(*logits.shape[:2], 2) % logits.size(-1)
    return weights * torch.zeros_like(weights).scatter(-1, turns, 1.0), 0


@dataclass
class Formula:
    """Tensors are [seq, batch, ...]. The weights have the names that they have in Megatron's local layer spec."""

    groups: int = HEADS
    rotary: torch.Tensor = field(default_factory=lambda: frequencies(8))
    amplitude: float = 1.0
    neighbours: bool = False  # the rotation pairs neighbouring channels
    scale: float | None = None
    windows: tuple[int | None, ...] = (None, None)  # how many earlier tokens each layer sees
    latent: tuple[float, float] | None = None  # the factors of the latent queries and keys
    indexers: tuple[int, ...] = ()  # the layers that pick 4 keys for each query, which later layers keep
    index_reads_norm: bool = False
    index_neighbours: bool = False
    qk_norm: str = ""  # "head" or "across"
    gated_attention: bool = False
    delta_layers: tuple[int, ...] = ()
    norm_offset: int = 0
    post_norm: bool = False
    activation: Callable = F.silu
    embedding_scale: float = 1.0
    logits: Callable = lambda logits: logits
    router: Callable | None = None
    dense_layers: tuple[int, ...] = ()
    experts: int = 4
    shared_width: int = 0
    shared_gate: bool = False
    shortcut: bool = False
    predicts_further: bool = False

    def __call__(self, weights, tokens, labels, positions):
        """Returns each token's loss, and what the routers and further predictions add to the step's loss."""
        self.weights, self.positions, self.extra = weights, positions, 0
        table = weights["embedding.word_embeddings.weight"]
        x = table[tokens] * self.embedding_scale
        for number in range(len(self.windows)):
            x = self._layer(x, f"decoder.layers.{number}", number)
        if self.predicts_further:
            both = self._norm(table[tokens[1:]], "mtp.layers.0.enorm"), self._norm(x[:-1], "mtp.layers.0.hnorm")
            self.positions = positions[:-1]
            further = self._layer(
                self._linear(torch.cat(both, -1), "mtp.layers.0.eh_proj"), "mtp.layers.0.transformer_layer", 0
            )
            self.extra += 0.1 * self._losses(further, "mtp.layers.0", labels[1:]).mean()
        return self._losses(x, "decoder", labels), self.extra

    def _losses(self, x, name, labels):
        logits = self.logits(self._linear(self._norm(x, f"{name}.final_layernorm"), "output_layer"))
        return -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]

    def _linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x, name):
        return (
            x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (self.weights[f"{name}.weight"] + self.norm_offset)
        )

    def _layer(self, x, name, number):
        x = x + self._after(self._attention(self._norm(x, f"{name}.input_layernorm"), name, number), name, "attn_norm")
        normed, is_first_half = self._norm(x, f"{name}.pre_mlp_layernorm"), self.shortcut and "second" not in name
        is_dense = self.shortcut or not self.router or number in self.dense_layers
        x = x + self._after((self._mlp if is_dense else self._experts)(normed, f"{name}.mlp"), name, "mlp_layernorm")
        return (
            self._layer(x, f"{name}.second", number) + self._experts(normed, f"{name}.shortcut") if is_first_half else x
        )

    def _after(self, x, name, part):
        return self._norm(x, f"{name}.post_{part}") if self.post_norm else x

    def _mlp(self, x, name):
        gate, up = self._linear(x, f"{name}.linear_fc1").chunk(2, -1)
        return self._linear(self.activation(gate) * up, f"{name}.linear_fc2")

    def _experts(self, x, name):
        shares, loss = self.router(self._linear(x, f"{name}.router"), self.weights.get(f"{name}.router.expert_bias"))
        self.extra += loss
        outputs = [self._mlp(x, f"{name}.experts.local_experts.{number}") for number in range(self.experts)]
        outputs += [x] * (shares.size(-1) - self.experts)
        total = (torch.stack(outputs, -1) * shares[:, :, None]).sum(-1)
        if not self.shared_width:
            return total
        assert self.weights[f"{name}.shared_experts.linear_fc2.weight"].size(1) == self.shared_width
        gate = F.linear(x, self.weights[f"{name}.shared_experts.gate_weight"]).sigmoid() if self.shared_gate else 1
        return total + self._mlp(x, f"{name}.shared_experts") * gate

    def _rotate(self, x, neighbours=None):
        size = 2 * len(self.rotary)
        neighbours = self.neighbours if neighbours is None else neighbours
        pairs = (x[..., 0:size:2], x[..., 1:size:2]) if neighbours else x[..., :size].chunk(2, -1)
        angles = self.positions[:, :, None, None] * self.rotary
        turned = torch.complex(*pairs) * torch.polar(torch.full_like(angles, self.amplitude), angles)
        return torch.cat([turned.real, turned.imag, x[..., size:]], -1)

    def _attention(self, x, layer, number):
        name = f"{layer}.self_attention"
        if number in self.delta_layers:
            return self._delta_rule(x, name)
        query, key, value, gate = (self._latent_parts if self.latent else self._parts)(x, name)
        scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * (self.scale or query.size(-1) ** -0.5)
        distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
        hidden = (distance < 0) | (distance > (self.windows[number] or len(x)))
        if number in self.indexers:
            index = self._index(x.detach(), name).masked_fill(hidden, -math.inf)
            self.unpicked = (hidden | (best(index, 4) == 0))[:, None]
            target = scores.detach().masked_fill(self.unpicked, -math.inf).softmax(-1).mean(1)
            predicted = index.masked_fill(self.unpicked[:, 0], -1e30).log_softmax(-1)
            self.extra += 0.7 * F.kl_div(predicted, target, reduction="none").sum(-1).mean()
        hidden = self.unpicked if self.indexers else hidden
        mixed = torch.einsum("bhqk,kbhd->qbhd", scores.masked_fill(hidden, -math.inf).softmax(-1), value)
        return self._linear((mixed * gate).flatten(2), f"{name}.linear_proj")

    def _index(self, x, name):
        """Has 16 heads of size 12."""
        latent, own = self._linear(x, f"{name}.linear_q_down_proj"), f"{name}.dsa_indexer"
        latent = self._norm(latent, f"{name}.q_layernorm") if self.index_reads_norm else latent
        query = self._linear(latent.detach(), f"{own}.wq_b").unflatten(-1, (16, 12))
        norm = self.weights[f"{own}.k_norm.weight"], self.weights[f"{own}.k_norm.bias"]
        key = F.layer_norm(self._linear(x, f"{own}.wk"), (12,), *norm, 1e-6)[:, :, None]
        query, key = (self._rotate(part, self.index_neighbours).permute(1, 2, 0, 3) for part in (query, key))
        shares = self._linear(x, f"{own}.weights_proj").permute(1, 2, 0)[..., None] / 16**0.5 / 12**0.5
        return ((query @ key.mT).relu() * shares).sum(1)

    def _parts(self, x, name):
        each = HEADS // self.groups
        packed = self._linear(x, f"{name}.linear_qkv").unflatten(
            -1, (self.groups, (1 + self.gated_attention) * each + 2, -1)
        )
        query, gate, key, value = (
            part.flatten(2, 3) for part in packed.split([each, each * self.gated_attention, 1, 1], 3)
        )
        if self.qk_norm:
            first = 2 if self.qk_norm == "across" else 3
            query = self._norm(query.flatten(first), f"{name}.q_layernorm").view_as(query)
            key = self._norm(key.flatten(first), f"{name}.k_layernorm").view_as(key)
        key, value = (part.repeat_interleave(each, 2) for part in (self._rotate(key), value))
        return self._rotate(query), key, value, gate.sigmoid() if self.gated_attention else 1

    def _latent_parts(self, x, name):
        size = 2 * len(self.rotary)
        if f"{name}.linear_q_proj.weight" in self.weights:
            query = self._linear(x, f"{name}.linear_q_proj")
        else:
            query = self._norm(self._linear(x, f"{name}.linear_q_down_proj"), f"{name}.q_layernorm") * self.latent[0]
            query = self._linear(query, f"{name}.linear_q_up_proj")
        query, down = query.unflatten(-1, (HEADS, -1)), self._linear(x, f"{name}.linear_kv_down_proj")
        both = self._linear(
            self._norm(down[..., :-size], f"{name}.kv_layernorm") * self.latent[1], f"{name}.linear_kv_up_proj"
        )
        key, value = both.unflatten(-1, (HEADS, -1)).tensor_split([query.size(-1) - size], -1)
        key = torch.cat([key, self._rotate(down[:, :, None, -size:]).expand(-1, -1, HEADS, -1)], -1)
        return torch.cat([query[..., :-size], self._rotate(query[..., -size:])], -1), key, value, 1

    def _delta_rule(self, x, name):
        """Has 2 heads of size 8, and a convolution over 3 tokens."""
        mixed, gate, beta, alpha = self._linear(x, f"{name}.in_proj").split([48, 16, 2, 2], -1)
        taps = self.weights[f"{name}.conv1d.weight"][:, 0]
        mixed = F.silu((F.pad(mixed, (0, 0, 0, 0, 2, 0)).unfold(0, 3, 1) * taps).sum(-1))
        query, key, value = mixed.unflatten(-1, (3, 2, 8)).unbind(2)
        query, key = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (query, key))
        decay = (-self.weights[f"{name}.A_log"].exp() * F.softplus(alpha + self.weights[f"{name}.dt_bias"])).exp()
        state, outputs = x.new_zeros(x.size(1), 2, 8, 8), []
        for step in range(len(x)):
            state = state * decay[step, ..., None, None]
            change = (value[step] - (state * key[step, ..., None]).sum(-2)) * beta[step, ..., None].sigmoid()
            state = state + key[step, ..., None] * change[..., None, :]
            outputs.append((state * query[step, ..., None]).sum(-2) / 8**0.5)
        normed = self._norm(torch.stack(outputs), f"{name}.out_norm")
        return self._linear(normed.flatten(2) * F.silu(gate), f"{name}.out_proj")
