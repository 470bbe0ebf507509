"""The setting recompute under DDP, FSDP, DeepSpeed and --cp. The oracle is a plain loop over stock code."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import autopatch
from kept_bytes import outcomes_of, restart
from stock import tiny_model, token_ids

pytestmark = [pytest.mark.needs("transformers>=4.57"), pytest.mark.needs("torch>=2.8"), pytest.mark.patched(ranks=2)]
RATE, STEPS = 0.3, 3
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}


def build(kind="llama"):
    if kind != "lora":
        return tiny_model(kind, **EXPERTS if kind == "qwen3_moe" else {})
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def batches(is_shared=False):
    return [ids if is_shared else ids.chunk(2)[dist.get_rank()] for ids in token_ids(2 * STEPS).chunk(STEPS)]


def mean(loss):
    dist.all_reduce(total := loss.detach().clone())
    return total.item() / 2


def loop(model, is_shared=False):
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for ids in batches(is_shared):
        optimizer.zero_grad()
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(mean(loss))
    return losses


@pytest.fixture(scope="module")
def stock():
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    autopatch.deactivate()
    return {kind: loop(build(kind), is_shared=True) for kind in ("llama", "qwen3_moe", "lora")}


LEVELS = [*(pytest.param(level, marks=pytest.mark.slow) for level in ("cheap", "mlp")), "layer"]


@pytest.fixture(autouse=True)
def _every_layer_gets_its_level(level):
    with outcomes_of("DecoderLayer") as counts:
        yield
    assert list(counts) == [""]


class TestWrappers:
    @pytest.fixture(scope="class", params=LEVELS)
    def level(self, request, stock):
        restart(request.param)

    @pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "lora"])
    def test_ddp(self, stock, kind):
        assert_close(loop(torch.nn.parallel.DistributedDataParallel(build(kind))), stock[kind], rtol=1e-5, atol=0)

    @pytest.mark.parametrize("parts", [("DecoderLayer",), ("DecoderLayer", "MLP", "Norm"), ("Linear",)], ids=" ".join)
    def test_fsdp2(self, stock, parts):
        from torch.distributed.fsdp import fully_shard

        model = build()
        for part in reversed(list(model.model.layers.modules())):
            if type(part).__name__.endswith(parts):
                fully_shard(part)
        assert_close(loop(fully_shard(model)), stock["llama"], rtol=1e-5, atol=0)

    @pytest.mark.slow
    def test_fsdp2_under_autocast_rebuilds_the_copies_of_gathered_weights(self, stock):
        from torch.distributed.fsdp import fully_shard

        model = build()
        for layer in model.model.layers:
            fully_shard(layer)
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        assert_close(loop(fully_shard(model)), stock["llama"], rtol=5e-3, atol=0)

    @pytest.mark.parametrize("has_original_parameters", [False, True])
    def test_fsdp1(self, stock, has_original_parameters):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        model = build()
        options = {"use_orig_params": has_original_parameters, "device_id": torch.device("cpu")}
        policy = ModuleWrapPolicy({type(model.model.layers[0])})
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)
        assert_close(loop(model), stock["llama"], rtol=1e-5, atol=0)

    @pytest.mark.slow
    @pytest.mark.needs("deepspeed")
    @pytest.mark.parametrize(
        ("stage", "kind", "persistent"), [(2, "llama", 0), (3, "llama", 0), (3, "llama", 40), (3, "lora", 40)]
    )
    def test_deepspeed(self, stock, stage, kind, persistent, monkeypatch):
        import deepspeed

        # Only inference uses this operator, which takes a minute to compile.
        monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
        zero = {"stage": stage, "reduce_bucket_size": 3000, "stage3_param_persistence_threshold": persistent}
        zero.update(stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=0)  # so that weights are released
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "gradient_clipping": 1e9}
        model, losses = build(kind), []
        optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], RATE)
        config["zero_allow_untested_optimizer"] = True
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for ids in batches():
            engine.backward(loss := engine(input_ids=ids, labels=ids).loss)
            engine.step()
            losses.append(mean(loss))
        engine.destroy()
        assert_close(losses, stock[kind], rtol=1e-5, atol=0)


class TestContextParallelism:
    @pytest.fixture(scope="class", params=LEVELS)
    def level(self, request, stock):
        restart(request.param, cp=2)

    @pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "lora"])
    def test_split_layers_are_recomputed(self, stock, kind):
        from sweeps.common import FUSED, outcomes

        before = outcomes()["split", FUSED]
        assert_close(loop(build(kind), is_shared=True), stock[kind], rtol=1e-5, atol=0)
        assert outcomes()["split", FUSED] > before
