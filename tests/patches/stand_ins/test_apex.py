"""Apex's stand-in, against float64 formulas of what its kernels compute."""

import copy
import io
import math
import random

import pytest

from autopatch import AutopatchError

pytestmark = pytest.mark.patched


def formula_step(name, options, weights, grads, states, step):
    """Returns the weights after one step, and updates the dicts in ``states``."""
    lr, decay, eps = options["lr"], options["weight_decay"], options.get("eps")
    beta1, beta2 = options.get("betas", (0, 0))
    first, second = (1 - beta1**step, 1 - beta2**step) if options.get("bias_correction") else (1, 1)
    rate = 1 - beta1 if options.get("grad_averaging", True) else 1
    clipping = max(1, math.hypot(*(grad.norm() for grad in grads)) / options.get("max_grad_norm", math.inf))
    results = []
    for w, g, state in zip(weights, grads, states, strict=True):
        m, v, g = state.get("m", 0), state.get("v", 0), g / clipping
        if name in ("FusedAdam", "FusedLAMB"):
            g = g if options["adam_w_mode"] else g + decay * w
            m, v = beta1 * m + rate * g, beta2 * v + (1 - beta2) * g * g
            update = m / first / ((v / second).sqrt() + eps) + decay * w * options["adam_w_mode"]
            if name == "FusedLAMB" and (decay or options["use_nvlamb"]):
                update = update * w.norm() / update.norm()
        elif name == "FusedAdagrad":
            g = g if options["adagrad_w_mode"] else g + decay * w
            v = v + g * g
            update = g / (v.sqrt() + eps) + decay * w * options["adagrad_w_mode"]
        elif name == "FusedSGD":
            g = g if options["wd_after_momentum"] else g + decay * w
            m = g if step == 1 else options["momentum"] * m + (1 - options["dampening"]) * g
            update = (g + options["momentum"] * m if options["nesterov"] else m) + decay * w * options[
                "wd_after_momentum"
            ]
        else:
            norm, power = (g.norm(), 2) if options["norm_type"] else (g.abs().max(), 1)
            v = norm if step == 1 and not options["init_zero"] else v
            v = (beta2 * v**power + (1 - beta2) * norm**power) ** (1 / power)
            denominator = v / second**0.5 + eps
            m = beta1 * m + rate * (g / denominator + decay * w if options["reg_inside_moment"] else g)
            update = m / first if options["reg_inside_moment"] else m / first / denominator + decay * w
        state.update(m=m, v=v)
        results.append(w - lr * update)
    return results


def random_options(name, rng):
    def flags(*names):
        return {name: rng.random() < 0.5 for name in names}

    adam = {"betas": (rng.uniform(0.5, 0.9), rng.uniform(0.7, 0.99)), "eps": 1e-3, **flags("bias_correction")}
    nesterov = rng.random() < 0.5
    return {"lr": rng.uniform(0.01, 0.1), "weight_decay": rng.choice([0, 0.3])} | {
        "FusedAdam": adam | flags("adam_w_mode", "capturable"),
        "FusedLAMB": adam
        | flags("adam_w_mode", "grad_averaging", "use_nvlamb")
        | {"max_grad_norm": rng.choice([1, 99])},
        "FusedAdagrad": {"eps": 1e-3, **flags("adagrad_w_mode")},
        "FusedSGD": {
            "momentum": 0.8,
            "nesterov": nesterov,
            "dampening": 0.3 * (not nesterov),
            **flags("wd_after_momentum"),
        },
        "FusedNovoGrad": adam
        | flags("reg_inside_moment", "grad_averaging", "init_zero")
        | {"norm_type": rng.choice([0, 2])},
    }[name]


def saved_and_loaded(state):
    import torch

    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@pytest.mark.parametrize("name", ["FusedAdam", "FusedLAMB", "FusedAdagrad", "FusedSGD", "FusedNovoGrad"])
def test_optimizer_follows_the_formula_across_a_resume(target, name):
    import torch
    from apex import optimizers

    from formulas import leaves

    for seed in range(12 if target.name == "cpu" else 4):
        torch.manual_seed(seed)
        options, params = random_options(name, random.Random(seed)), leaves(torch.float32, (3, 5), (7,))
        weights, states = [param.detach().cpu().double() for param in params], [{}, {}]
        optimizer = getattr(optimizers, name)(params, **options)
        for step in range(1, 5):
            grads = [torch.randn(param.shape) for param in params]
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(param.device, copy=True)
            optimizer.step()
            weights = formula_step(name, options, weights, [grad.double() for grad in grads], states, step)
            if step == 2:
                saved, optimizer = saved_and_loaded(optimizer.state_dict()), type(optimizer)(params, **options)
                optimizer.load_state_dict(saved)
        for param, weight in zip(params, weights, strict=True):
            torch.testing.assert_close(param.detach().cpu().double(), weight, atol=1e-5, rtol=1e-5, msg=str(options))
        optimizer.zero_grad()
        assert params[0].grad is None


def test_adam_resumes_apexs_checkpoint_without_rounding_its_moments(target):
    import torch
    from apex.optimizers import FusedAdam

    torch.manual_seed(0)
    group = {"lr": 0.1, "bias_correction": True, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "step": 7}
    state = {"exp_avg": torch.randn(9), "exp_avg_sq": torch.rand(9)}
    param, grad = torch.randn(9).bfloat16().cuda().requires_grad_(), torch.randn(9).bfloat16()
    moments = {"m": state["exp_avg"].double(), "v": state["exp_avg_sq"].double()}
    weights = [param.detach().cpu().double()]
    (expected,) = formula_step("FusedAdam", {**group, "adam_w_mode": True}, weights, [grad.double()], [moments], 8)

    optimizer = FusedAdam([param])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [{**group, "params": [0]}]})
    param.grad = grad.cuda()
    optimizer.step()
    saved = saved_and_loaded(copy.deepcopy(optimizer).state_dict())
    assert saved["param_groups"] == [{**group, "step": 8, "params": [0]}] and saved["state"][0].keys() == state.keys()
    torch.testing.assert_close(saved["state"][0]["exp_avg"], moments["m"].float())
    torch.testing.assert_close(param.detach().cpu(), expected.bfloat16())


def test_master_weights_keep_updates_that_float16_would_lose(target):
    import torch
    from apex.optimizers import FusedAdam

    param = torch.ones(4, dtype=torch.float16, device="cuda", requires_grad=True)
    optimizer = FusedAdam([param], lr=1e-4, capturable=True, master_weights=True)
    for _ in range(10):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert param.tolist() == [torch.tensor(0.999).half().item()] * 4


@pytest.mark.parametrize("name", ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"])
def test_norm_follows_the_formula(target, name):
    import torch
    from apex import normalization
    from torch.func import functional_call

    from formulas import compare, leaves

    for seed in range(8):
        torch.manual_seed(seed)
        rng, is_mixed, is_rms = random.Random(seed), "Mixed" in name, "RMS" in name
        shape, batch = rng.choice([(16,), (3, 8)]), rng.choice([(), (5,), (2, 3)])
        layer = getattr(normalization, name)(shape, eps=0.1, elementwise_affine=is_mixed or seed % 3 > 0)
        names = [name for name, _ in layer.named_parameters()]
        dtype = rng.choice([torch.float32, torch.bfloat16])
        own_dtype = torch.float32 if is_mixed else dtype
        inputs = leaves(dtype, batch + shape) + leaves(own_dtype, *[shape] * len(names))

        def ours(x, *parameters, layer=layer, names=names):
            return functional_call(layer, dict(zip(names, parameters, strict=True)), x)

        def plain(x, weight=1, bias=0, shape=shape, is_rms=is_rms):
            dims = tuple(range(-len(shape), 0))
            x = x if is_rms else x - x.mean(dims, keepdim=True)
            return x / (x.square().mean(dims, keepdim=True) + 0.1).sqrt() * weight + bias

        compare(ours, plain, inputs, f"seed {seed}", dtype=own_dtype)


def test_norms_return_autocasts_dtype(target):
    import torch
    import torch.nn.functional as F
    from apex.contrib.layer_norm import FastLayerNorm
    from apex.normalization import FusedLayerNorm, FusedRMSNorm

    x = torch.randn(3, 16, device="cuda")
    for cls, plain in ((FusedLayerNorm, F.layer_norm), (FastLayerNorm, F.layer_norm), (FusedRMSNorm, F.rms_norm)):
        with torch.autocast("cuda", torch.bfloat16):
            output = cls(16).cuda()(x)
        torch.testing.assert_close(output.cpu(), plain(x.cpu(), [16], eps=1e-5).bfloat16(), atol=0.03, rtol=0)


def test_cross_entropy_follows_the_formula(target):
    import torch
    from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

    from formulas import compare, leaves

    labels = torch.tensor([3, 0, 1, 6])

    def plain(logits):
        surprisal = -logits.log_softmax(-1)
        return (0.8 * surprisal[range(4), labels] + 0.2 * surprisal.mean(-1)) * (labels != 0)

    compare(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels.cuda(), 0.2), plain, leaves(torch.float32, (4, 7)), "")


def test_multi_tensor_operators_and_their_overflow_flag(target):
    import amp_C
    import torch
    from apex.multi_tensor_apply import multi_tensor_applier as apply

    flag, xs = torch.zeros(1, dtype=torch.int32).cuda(), [torch.tensor([3.0, 4.0]).cuda(), torch.tensor([12.0]).cuda()]
    total, each = apply(amp_C.multi_tensor_l2norm, flag, [xs], True)
    assert (total.tolist(), each.tolist()) == ([13], [5, 12])
    ys = [torch.empty_like(x, dtype=torch.float16) for x in xs]
    apply(amp_C.multi_tensor_scale, flag, [xs, ys], 0.5)
    apply(amp_C.multi_tensor_axpby, flag, [xs, ys, xs], 2, 10, -1)
    assert (xs[0].tolist(), flag.item()) == ([21, 28], 0)
    xs[0][0] = math.inf
    apply(amp_C.multi_tensor_scale, flag, [xs, ys], 0.5)
    assert flag.item() == 1


def test_what_is_not_served_is_absent_to_a_probe_and_refused_when_used():
    try:
        from apex import amp
    except ImportError:
        amp = None
    assert amp is None

    from apex import amp
    from apex.optimizers import FusedAdam

    with pytest.raises(AutopatchError, match=r"device-apex.apex.*apex\.amp\.initialize.*torch\.autocast"):
        amp.initialize(None, None, opt_level="O1")
    with pytest.raises(RuntimeError, match="amsgrad"):
        FusedAdam([], amsgrad=True)


@pytest.mark.slow
@pytest.mark.needs("deepspeed")
@pytest.mark.patched(ranks=1)
def test_zero_accepts_adam():
    import deepspeed
    import torch
    from apex.optimizers import FusedAdam, FusedSGD
    from deepspeed.runtime.zero.utils import is_zero_supported_optimizer

    deepspeed.init_distributed()
    params = [torch.ones(1, requires_grad=True)]
    assert is_zero_supported_optimizer(FusedAdam(params)) and not is_zero_supported_optimizer(FusedSGD(params, lr=1))


@pytest.mark.slow
def test_norms_can_be_traced_and_compiled():
    import torch
    from apex.normalization import FusedLayerNorm, FusedRMSNorm

    model, x = torch.nn.Sequential(FusedRMSNorm(8), FusedLayerNorm(8)), torch.randn(3, 8)
    for recorded in (torch.jit.trace(model, x * 2), torch.compile(model, backend="eager", fullgraph=True)):
        torch.testing.assert_close(recorded(x), model(x))
