"""Translates MindSpeed-LLM's rotary scaling and latent attention."""

from __future__ import annotations

import math

from autopatch.table.flags.command_line import CommandLine, Refused

_ORIGINAL_LENGTH = "--rope-scaling-original-max-position-embeddings"


def _head_size(line: CommandLine) -> int:
    if "--kv-channels" in line:
        return line.get("--kv-channels", int)
    return line.get("--hidden-size", int) // line.positive("--num-attention-heads")


def _rotary_size(line: CommandLine) -> int:
    return int(_head_size(line) * min(line.get("--rotary-percent", float, 1.0), 1.0))


def _base(line: CommandLine) -> float:
    return line.get("--rotary-base", float, 10000.0)


def _slow_down(line: CommandLine, divisors: list[float], amplitude: float = 1.0) -> None:
    """Divides each rotary frequency by its divisor, and multiplies the rotated queries and keys by ``amplitude``."""
    line.features["rotary_divisors"] = divisors
    if amplitude != 1 and "--use-glm-rope" not in line:  # GLM's rotation takes no amplitude
        if _rotary_size(line) != _head_size(line):
            raise Refused("It would scale only the rotary part of each head, which Megatron cannot do.")
        scale = line.attributes.get("softmax_scale", _head_size(line) ** -0.5)
        line.attributes["softmax_scale"] = scale * amplitude**2


def _blend(factor: float, scaled_share: float) -> float:
    """Returns the divisor that mixes a frequency with that frequency divided by ``factor``."""
    share = min(max(scaled_share, 0.0), 1.0)
    return 1 / (1 - share + share / factor)


def llama3(line: CommandLine) -> None:
    low, high = line.get("--low-freq-factor", float), line.get("--high-freq-factor", float)
    length, size = line.get("--original-max-position-embeddings", float), _rotary_size(line)
    factor = line.get("--rope-scaling-factor", float, 8.0)
    if not (low < high and factor > 0):
        raise Refused("It needs --low-freq-factor below --high-freq-factor, and --rope-scaling-factor above 0.")
    turns = [length / (2 * math.pi * _base(line) ** (index / size)) for index in range(0, size, 2)]
    _slow_down(line, [_blend(factor, (high - each) / (high - low)) for each in turns])


def yarn(line: CommandLine) -> None:
    """Without latent attention, the factor is the ratio of the two lengths, whatever --rope-scaling-factor says."""
    length, size = line.positive(_ORIGINAL_LENGTH), _head_size(line)
    if _rotary_size(line) != size:
        raise Refused("MindSpeed-LLM computes YaRN for the whole head, whatever --rotary-percent says.")
    factor = line.positive("--max-position-embeddings") / length

    def index_with(turns: int) -> float:
        return size * math.log(length / (turns * 2 * math.pi)) / (2 * math.log(_base(line)))

    def magnitude(flag: str, default: float) -> float:
        return 0.1 * line.get(flag, float, default) * math.log(max(factor, 1)) + 1

    first = max(math.floor(index_with(line.get("--beta-fast", int, 32))), 0)
    last = min(math.ceil(index_with(line.get("--beta-slow", int, 1))), size - 1)
    divisors = [_blend(factor, (index - first) / (last - first or 0.001)) for index in range(size // 2)]
    _slow_down(line, divisors, magnitude("--rope-scaling-mscale", 1) / magnitude("--rope-scaling-mscale-all-dim", 0))


def longrope(line: CommandLine) -> None:
    length = line.positive(_ORIGINAL_LENGTH)
    which = "long" if line.get("--seq-length", int) > length else "short"
    divisors = line.get(f"--{which}-factor", lambda text: [float(part) for part in text.split(",")])
    if len(divisors) != _rotary_size(line) // 2:
        raise Refused(f"--{which}-factor has {len(divisors)} numbers for {_rotary_size(line) // 2} rotary frequencies.")
    stretch = max(line.get("--max-position-embeddings", int) / length, 1)
    amplitude = line.get(f"--{which}-mscale", float, math.sqrt(1 + math.log(stretch) / math.log(length)))
    _slow_down(line, divisors, amplitude)


def latent_yarn(line: CommandLine) -> None:
    line.put("--rope-type", "yarn")
    line.put("--rotary-scaling-factor", line.get("--rope-scaling-factor", float, 8.0))
    line.put("--mscale", line.get("--rope-scaling-mscale", float, 1.0))
    line.put("--mscale-all-dim", line.get("--rope-scaling-mscale-all-dim", float, 0.0))
    line.attributes.update(
        original_max_position_embeddings=line.positive(_ORIGINAL_LENGTH),
        beta_fast=line.get("--beta-fast", int, 32),
        beta_slow=line.get("--beta-slow", int, 1),
    )


def latent_attention(line: CommandLine) -> None:
    """Checks that Megatron's latent attention computes what MindSpeed-LLM's does, and gives it the same defaults."""
    if "--multi-latent-attention" not in line:
        raise Refused("It needs --multi-latent-attention.")
    if "--add-qkv-bias" in line or "--disable-bias-linear" not in line:
        raise Refused("Megatron's latent attention has no biases on its queries, keys and values.")
    if "--rope-scaling-type" not in line and _rotary_size(line) < line.get("--qk-pos-emb-head-dim", int, 64):
        raise Refused("With --kv-channels below --qk-pos-emb-head-dim, it rotates only a part of the rotary key.")
    line.put("--rope-type", "rope")  # Megatron's default is YaRN
    line.drop("--rotary-scaling-factor", "--mscale", "--mscale-all-dim", "--group-query-attention")


def partial_rotary(line: CommandLine) -> None:
    if share := line.get("--partial-rotary-factor", float):
        line.put("--rotary-percent", share * line.get("--rotary-percent", float, 1.0))


def restarting_positions(line: CommandLine) -> None:
    """Within one document, a restart changes no distance between tokens. It matters only if pieces span documents."""
    if line.size("pipeline") > 1 or "--multi-latent-attention" in line or "--mtp-num-layers" in line:
        raise Refused(
            "With --reset-position-ids, the rotary positions restart inside a piece. That is built only for one "
            "pipeline stage, without latent attention or multi-token prediction."
        )
    line.features["given_positions"] = True
