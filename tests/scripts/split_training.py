"""Trains in several ways, and writes what each logs. With --cp N on N times the ranks, the numbers must be the same."""

import itertools
import json
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object, set_seed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

STEPS = 3
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")


def build():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    if IS_TRANSFORMERS_4:  # each expert is a module there, and DDP needs every module to get a gradient
        experts["num_experts_per_tok"] = 4
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**sizes, **experts, **heads, initializer_range=0.1)
    return transformers.Qwen3MoeForCausalLM(config).cuda()


def documents(count, width=None):
    """Of unequal lengths, with labels on a tail of each."""
    rng, rows = random.Random(count), []
    for _ in range(count):
        ids = [rng.randrange(1, 96) for _ in range(width or rng.randint(15, 45))]
        cut = rng.randrange(len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * cut + ids[cut:]})
    return rows


def collate(rows):
    def padded(name, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": padded("labels", -100)}


def collate_with_noise(rows):
    batch = collate(rows)
    batch["input_ids"][:, 0] = random.randrange(1, 96)
    return batch


class Stream(IterableDataset):
    def __iter__(self):
        return iter(documents(13, width=27))


def plain_loop(wrap, **sampler):
    model, data = build(), documents(24)
    model.gradient_checkpointing_enable()
    model = wrap(model)
    optimizer, log = torch.optim.SGD(model.parameters(), 0.5), []
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, **sampler), collate_fn=collate)
    for index, batch in zip(range(2 * STEPS), loader, strict=False):
        loss = model(**{name: value.cuda() for name, value in batch.items()}).loss
        loss.backward()
        dist.all_reduce(loss := loss.detach())
        log.append(loss.item() / dist.get_world_size())
        if index % 2:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            log.append(getattr(norm, "full_tensor", lambda norm=norm: norm)().item())
            optimizer.step()
            optimizer.zero_grad()
    return log


def sharded(model, **options):
    for part in (*model.model.layers, model):
        fully_shard(part, **options)
    return model


def sharded_in_parts(model):
    """The first group's second batch has no padding, and so no mask."""
    calls = itertools.count()

    def unpad(_model, args, batch):
        if next(calls) == 1 and dist.get_rank() < dist.get_world_size() // 2:
            return args, {**batch, "attention_mask": None}

    for layer in model.model.layers:
        fully_shard(layer.mlp)
    model.register_forward_pre_hook(unpad, with_kwargs=True)
    return sharded(model)


def with_accelerate(data, **loading):
    accelerator = Accelerator(gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(**loading))
    model = build()
    set_seed(5, device_specific=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(data, 2, collate_fn=collate_with_noise)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    log = [accelerator.num_processes]
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                log.append(accelerator.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        log += [accelerator.reduce(loss.detach(), how).item() for how in ("sum", "mean")] + schedule.get_last_lr()
    for batch in loader:
        with torch.no_grad():
            log += accelerator.gather_for_metrics(model.eval()(**batch).logits.square().mean((1, 2))).tolist()
    with accelerator.split_between_processes(list(range(7))) as own:
        log += gather_object([sum(own), accelerator.process_index])
    dist.all_reduce(lasts := torch.tensor(int(accelerator.is_last_process)).cuda())
    log.append(lasts.item())
    AcceleratorState._reset_state()
    return log


def with_trainer(data, **settings):
    def metrics(result):
        return {"rows": len(result.label_ids), "score": float(result.predictions[result.label_ids != -100].mean())}

    arguments = transformers.TrainingArguments(
        "output", per_device_train_batch_size=2, per_device_eval_batch_size=2, gradient_accumulation_steps=2,
        learning_rate=1e-2, logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
        include_num_input_tokens_seen="all", **settings,
    )  # fmt: skip
    trainer = transformers.Trainer(
        build(), arguments, collate_with_noise, data, documents(7), compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda logits, _: next(x for x in logits if x.dim() == 3).logsumexp(-1),
    )  # fmt: skip
    trainer.train()
    trainer.evaluate()
    log = [
        value
        for entry in trainer.state.log_history
        for name, value in entry.items()
        if "time" not in name and "second" not in name
    ]
    return [*log, trainer.get_total_train_batch_size(arguments)]


WAYS = {
    "ddp": lambda: plain_loop(DistributedDataParallel, num_replicas=dist.get_world_size(), rank=dist.get_rank()),
    "fsdp2": lambda: plain_loop(sharded),
    "fsdp2, in parts": lambda: plain_loop(sharded_in_parts),
    "fsdp2, bf16": lambda: plain_loop(
        lambda model: sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    ),
    "accelerate": lambda: with_accelerate(documents(13)),
    "accelerate, dispatched": lambda: with_accelerate(Stream()),
    "accelerate, split batches": lambda: with_accelerate(documents(7), split_batches=True),
    "trainer": lambda: with_trainer(
        documents(19), num_train_epochs=1, gradient_checkpointing=True, dataloader_num_workers=1
    ),
    "trainer, streamed": lambda: with_trainer(
        Stream(), max_steps=STEPS, accelerator_config={"dispatch_batches": False}
    ),
    "trainer, rebalanced": lambda: with_trainer(documents(16), max_steps=2, train_sampling_strategy="batch_rebalance"),
}
if IS_TRANSFORMERS_4:
    del WAYS["trainer, rebalanced"]

if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    logs = {name: WAYS[name]() for name in sys.argv[2:] or WAYS}
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(logs))
    dist.destroy_process_group()
