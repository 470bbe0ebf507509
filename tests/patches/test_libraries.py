"""The engine and the device pack on the real torch and transformers."""

import re

import pytest

from support import ROOT, rule

CPU = {"AUTOPATCH_DEVICE": "cpu"}
TINY = """
import torch, transformers
config = transformers.LlamaConfig(
    vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
"""


def test_rules_on_transformers_really_run(project):
    own = "def same(f): return lambda *args, **kwargs: f(*args, **kwargs)"
    targets = [
        "transformers.masking_utils.sdpa_mask",
        "transformers.LlamaForCausalLM.forward",
        'transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]',
        "transformers.loss.loss_utils.fixed_cross_entropy",
    ]
    project.write({"own.py": own}).rules(*(rule(target, wrap="own:same") for target in targets))
    script = f"""
import sys, transformers
print("transformers.models.llama.modeling_llama" in sys.modules)
{TINY}
from transformers.models.llama.modeling_llama import LlamaForCausalLM
tokens = torch.ones(1, 4, dtype=torch.long)
LlamaForCausalLM(config)(tokens, labels=tokens)
"""
    assert project.run(script, env={"AUTOPATCH_STRICT": 1, "AUTOPATCH_DISABLE": "kernels*"}).words == ["False"]
    assert [project.entry(f"toy.r{n}")["calls"] for n in (1, 2, 3, 4)] == [1, 1, 1, 1]


def test_libraries_hear_no_cuda_and_still_take_cuda_arguments(project):
    ask = (
        "from torch import cuda, ones\nask = lambda: (cuda.is_available(), cuda.device_count(), ones(1).to(0).is_cuda)"
    )
    project.write({"site-packages/library.py": ask, "site-packages/named.py": ask, "mine.py": ask, "setup.py": ask})
    script = f"""
import sys; sys.path.append("site-packages")
import library, named, mine, setup
print(*library.ask(), *setup.ask(), *named.ask(), *mine.ask())
{TINY}
import accelerate
print(transformers.utils.is_torch_cuda_available(), accelerate.utils.is_cuda_available())
print(torch.accelerator.is_available())
transformers.LlamaForCausalLM(config).save_pretrained("model")
for device_map in ("cuda", "cuda:0", 0, {{"": 0}}, "auto"):
    model = transformers.LlamaForCausalLM.from_pretrained("model", device_map=device_map)
    print(model(torch.ones(1, 2, dtype=torch.long).cuda()).logits.device)
"""
    out = project.run(script, env={**CPU, "AUTOPATCH_SET": "cuda_visible_to=named"}).ok().out
    words = re.sub(r".*real_accelerator\.py.*", "", out).split()  # DeepSpeed, where it is installed, logs to stdout
    assert words == [*["False", "0", "False"] * 2, *["True", "1", "True"] * 2, "False", "False", "True", *["cpu"] * 5]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(project, method):
    project.write({"a.py": "def f(): return 1"}).rules(rule("a.f"))
    script = f"""
        import a, torch
        def collate(_): return torch.tensor(a.f(), device="cuda")
        if __name__ == "__main__":
            options = dict(collate_fn=collate, num_workers=1, pin_memory=True, multiprocessing_context={method!r})
            print(*map(int, torch.utils.data.DataLoader(range(2), **options)))
    """
    result = project.run(script, env=CPU)
    assert result.words == ["10", "10"] and result.err.count("autopatch:") == 1


def test_users_rules_hold_under_the_compilers_and_torch_function(project):
    library = """
        import torch
        def wrapped(x): return x + 1
        def fixed(x): return x + 1
        def replaced(x): return x + 1
        class Wrapped(torch.nn.Module):
            def forward(self, x): return x + 1
        class Replaced(torch.nn.Module):
            def forward(self, x): return x + 1
    """
    own = """
        import functools, torch
        def helper(x): return torch.mul(x, 20)
        def replaced(x): return helper(x)
        def forward(self, x): return helper(x)
        def fixed(original):
            @functools.wraps(original)
            def wrapper(x): return original(x) * 10
            return wrapper
    """
    project.write({"a.py": library, "own.py": own}).rules(
        rule("a.wrapped"),
        rule("a.fixed", wrap="own:fixed"),
        rule("a.replaced", replace="own:replaced"),
        rule("a.Wrapped.forward"),
        rule("a.Replaced.forward", replace="own:forward"),
        rule("torch.Tensor.erfinv"),
        rule("torch.nn.functional.softsign"),
        rule("torch.exp2"),
    )
    script = """
        import torch, a, autopatch
        x = torch.ones(())
        for function in (a.wrapped, a.fixed, a.replaced, a.Wrapped(), a.Replaced()):
            compiled = torch.compile(function, backend="eager", fullgraph=True)
            compiled(x)
            with torch.compiler.set_stance("fail_on_recompile"):
                assert compiled(x) == function(x) == 20
            try:
                print(int(torch.jit.script(function)(x)))
            except autopatch.AutopatchError as error:
                print(str(error).rpartition("=")[2])

        def of_torch(x): return torch.stack([(x / 2).erfinv(), torch.nn.functional.softsign(x), torch.exp2(x)])
        class Sub(torch.Tensor): pass
        with torch.device("cpu"):
            under_a_mode = of_torch(x)
        compiled = torch.compile(of_torch, backend="eager")(x)
        for result in (of_torch(x), of_torch(x.as_subclass(Sub)), under_a_mode, compiled):
            torch.testing.assert_close(result.tolist(), [4.769363, 5.0, 20.0], atol=1e-5, rtol=0)
    """
    assert project.run(script, env=CPU).words == ["toy.r1", "20", "20", "toy.r4", "20"]


def test_deactivate_gives_back_stock_torch(project):
    script = """
        import torch, autopatch
        from torch import zeros
        def state():
            owners = [torch, torch.cuda, torch.cuda.memory, torch.Tensor, torch.device, torch.Generator,
                      torch.nn.Module, torch.distributed, type(torch._C._VariableFunctions),
                      torch.nn.parameter.UninitializedTensorMixin]
            return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
        before = state()
        for _ in range(2):
            autopatch.activate(device="cpu")
            with torch.device("meta"):
                print(zeros(1, device="cuda").device, torch.device("cuda"), zeros(1).device)
            with torch.autocast("cuda"):
                print(torch.get_autocast_dtype("cuda"))
            autopatch.deactivate()
            with torch.device("meta"):
                print(torch.device("cuda"), zeros(1).device, state() == before)
    """
    assert project.plain(script).words == ["cpu", "cpu", "meta", "torch.float16", "cuda", "meta", "True"] * 2


def test_the_rule_in_the_manual(project):
    page = (ROOT / "docs/writing-a-rule.md").read_text()
    project.write({name: text for text, name in re.findall(r"(?s)```\w+\n(# (my_fixes\.\w+).*?)```", page)})
    script = f"{TINY}tokens = torch.ones(1, 4, dtype=torch.long)\n"
    script += "print(transformers.LlamaForCausalLM(config)(tokens, labels=tokens).loss.item())"
    label, logged, loss = project.run(script, env={"AUTOPATCH_RULES": "my_fixes.toml"}).words
    assert (label, logged, project.entry("my-fixes.log-loss")["calls"]) == ("loss", loss, 1)


def test_backend_names(project):
    script = """
        from autopatch.patches.torch.names import map_backend
        for name in ("NCCL", "gloo", "cpu:gloo,cuda:nccl", "cuda:nccl", "cpu:gloo", None):
            print(map_backend(name, "cpu"), map_backend(name, "npu"))
    """
    assert project.plain(script).ok().out.splitlines() == [
        "gloo hccl",
        "gloo gloo",
        "gloo cpu:gloo,npu:hccl",
        "gloo npu:hccl",
        "cpu:gloo cpu:gloo",
        "None None",
    ]
