"""Trains towers and layouts under --cp, and writes split.json. Its arguments say which parts to run."""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

import autopatch
from megatron_cases import models, three_towers, train
from megatron_cases.layout_table import MODELS, PP, SPLIT_LAYOUTS, TP


def error_of(function):
    try:
        function()
    except autopatch.AutopatchError as error:
        return str(error)
    return None


def without_the_towers():
    holder = torch.nn.ModuleDict({name: models.make_model(num_layers=1) for name in ("text", "eyes")})
    holder.text(models.tokens(1, 8), None, None)


def pipeline_with_names(*names):
    run = train.Run({**MODELS["dense"], **PP})
    torch.nn.Module().add_module(names[parallel_state.get_pipeline_model_parallel_rank()], run.parts[0])
    run.prepare().step(0)


def tokens_in_each_tower(model):
    blocks = {
        "vision": model.vision_model.decoder, "audio": model.audio_tower.encoder,
        "language": model.language_model.decoder,
    }  # fmt: skip
    seen = {}
    for name, block in blocks.items():
        block.layers[0].mlp.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: len(inputs[0])}))
    with torch.no_grad():
        model(*three_towers.batch(0))
    return seen


tasks, ranks, results = sys.argv[1:], int(os.environ["WORLD_SIZE"]), {}
if "tensor" in tasks:
    results["unmatched on any stage"] = error_of(lambda: pipeline_with_names("stage0", "stage1"))
    results["matched on one stage"] = error_of(lambda: pipeline_with_names("visual", "stage1"))
    results["dense split pipeline"] = train.layout("dense split pipeline")  # new groups are slow to make
    gc.collect()
models.start()
results["unmatched"] = error_of(without_the_towers)

model = three_towers.build()  # it stays, so that every cp.NAME has its tower from here on
results["towers"], results["tokens"] = three_towers.train(model), tokens_in_each_tower(model)
if "reversed" in tasks:
    results["tokens in reverse"] = tokens_in_each_tower(three_towers.build(order=-1))
if "layouts" in tasks:
    names = [name for name in SPLIT_LAYOUTS if SPLIT_LAYOUTS[name][0] == ranks and name not in results]
    results.update({name: train.layout(name) for name in names})
if "tensor" in tasks:
    models.start(**TP)
    results["towers with tensor parallelism"] = three_towers.train(three_towers.build())

if dist.get_rank() == 0:
    Path("split.json").write_text(json.dumps(results))
dist.destroy_process_group()
