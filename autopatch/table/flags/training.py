"""Translates MindSpeed's flags for the pipeline, the tokenizer, the data and the weights."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence

from autopatch.table.flags.command_line import CommandLine, Refused

_RAW_DATA = (".parquet", ".arrow", ".csv", ".json", ".jsonl", ".txt")


def _lay_out(line: CommandLine, stages: Sequence[Sequence[int]]) -> None:
    """Gives Megatron's layout for the number of layers in each model chunk of each pipeline stage."""
    layers, size = line.get("--num-layers", int), line.size("pipeline")
    if len(stages) != size or len({len(stage) for stage in stages}) > 1 or sum(map(sum, stages)) != layers:
        raise Refused(f"It must share {layers} layers among {size} pipeline stages.")
    chunks = "|".join(
        "t" * bool(count) + f"*{count}" * (count > 1) for row in zip(*stages, strict=True) for count in row
    )
    line.drop("--num-layers-per-virtual-pipeline-stage")
    line.put("--pipeline-model-parallel-layout", f"E{chunks}{'m' * line.get('--mtp-num-layers', int, 0)}L")


def layers_of_stages(line: CommandLine) -> None:
    _lay_out(line, line.get("--num-layer-list", lambda text: [[int(part)] for part in text.split(",")]))


def layers_of_chunks(line: CommandLine) -> None:
    def stages(text: str) -> list[list[int]]:
        """Reads "[[0,1],[1,1]*2,[3,0]]", in which a stage may be repeated."""
        found = re.findall(r"(\[[\d, ]+\]) *(?:\* *(\d+))?", text)
        return [json.loads(stage) for stage, times in found for _ in range(int(times or 1))]

    _lay_out(line, line.get("--pipeline-num-transformer-layers", stages))


def adam_on_the_host(line: CommandLine) -> None:
    if line.get("--optimizer", str, "adam") != "adam":
        raise Refused("As in MindSpeed, it needs --optimizer adam.")
    line.put("--optimizer-cpu-offload")
    line.put("--optimizer-offload-fraction", 1.0)
    line.put("--use-precision-aware-optimizer")


def hugging_face_tokenizer(line: CommandLine) -> None:
    if line.get("--vocab-extra-ids", int, 0):
        raise Refused("Megatron's HuggingFaceTokenizer does not add the tokens of --vocab-extra-ids.")
    line.put("--tokenizer-model", line.get("--tokenizer-name-or-path", str))
    if "--tokenizer-not-use-fast" not in line:
        line.put("--tokenizer-hf-use-fast")


def _files(path: str) -> list[str]:
    return os.listdir(path) if os.path.isdir(path) else [path] if os.path.isfile(path) else []


def data_is_tokenized(line: CommandLine) -> None:
    path = (line.values("--data-path") or [""])[0]
    if not os.path.exists(f"{path}.idx") and any(name.endswith(_RAW_DATA) for name in _files(path)):
        raise Refused(
            "It is raw text, which MindSpeed-LLM tokenizes at the start. Run Megatron's tools/preprocess_data.py once, "
            "and give the prefix of the .bin and .idx files."
        )


def hugging_face_weights(line: CommandLine) -> None:
    """Megatron would find no checkpoint in such a folder, and start from random weights."""
    names = _files(line.get("--load", str))
    is_hugging_face = any(re.fullmatch(r".*\.safetensors|pytorch_model.*\.bin", name) for name in names)
    if is_hugging_face and "latest_checkpointed_iteration.txt" not in names:
        raise Refused("It holds Hugging Face weights. Convert them once, and give the converted checkpoint.")


def must_load(line: CommandLine) -> None:
    line.get("--load", str)
    line.put("--exit-on-missing-checkpoint")


def is_training(line: CommandLine) -> None:
    if "--train-iters" not in line and "--train-samples" not in line:
        raise Refused("It belongs to MindSpeed-LLM's own programs, and only a training run can do without it.")
