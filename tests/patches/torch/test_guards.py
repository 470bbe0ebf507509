"""A script's tests of a device's name. This file is the script, so it must compare no variable with "npu"."""

import ast
import copy
import dataclasses
import dis
import importlib
import inspect
import io
import json
import pickle
import random
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch
import yaml
from torch import nn

pytestmark = pytest.mark.patched(library="torch")
ACCELERATORS, BACKENDS = {"cuda", "xpu"}, {"cuda": True, "cpu": False, "meta": False}
ARGS = SimpleNamespace(device="cuda")


def is_gpu(kind):
    return kind == "cuda"


def kind_of(device):
    return device.type


def with_kind(device):
    return device, device.type


def stored(device):
    kind = device.type
    return kind == "cuda"


def matched(device):
    match device.type:
        case "cpu":
            return False
        case "cuda":
            return True


class Trainer:
    def __init__(self, device):
        self.kind = device.type

    def is_gpu(self):
        return self.kind == "cuda"


GUARDS = {
    "==": lambda device: device.type == "cuda",
    "reversed": lambda device: "cuda" == device.type,  # noqa: SIM300
    "!=": lambda device: not device.type != "cuda",  # noqa: SIM202
    "tuple": lambda device: device.type in ("cuda", "xpu"),
    "list": lambda device: not device.type not in ["cuda", "mps"],
    "set": lambda device: device.type in {"cuda", "xpu"},
    "named set": lambda device: device.type in ACCELERATORS,
    "variable": lambda device: device.type == ARGS.device,
    "substring": lambda device: "cuda" in device.type,
    "str": lambda device: "cuda" in str(device),
    "str of type": lambda device: str(device.type) == "cuda",
    "startswith": lambda device: device.type.startswith("cuda"),
    "str startswith": lambda device: str(device).startswith(("cuda", "xpu")),
    "split": lambda device: str(device).split(":")[0] == "cuda",
    "slice": lambda device: str(device)[:4] == "cuda",
    "lower": lambda device: device.type.lower() == "cuda",
    "key": lambda device: BACKENDS[device.type],
    "get": lambda device: BACKENDS.get(device.type, False),
    "getattr": lambda device: getattr(device, "type", None) == "cuda",
    "keyword": lambda device: dict(a=1, enabled=(device.type == "cuda"))["enabled"],  # noqa: C408
    "passed": lambda device: is_gpu(device.type),
    "passed by name": lambda device: is_gpu(kind=device.type),
    "returned": lambda device: kind_of(device) == "cuda",
    "attribute": lambda device: Trainer(device).is_gpu(),
    "unpacked": lambda device: is_gpu(with_kind(device)[1]),
    "set of names": lambda device: {one.type for one in [device]} == {"cuda"},
    "stored": stored,
    "match": matched,
}


def test_every_spelling_takes_the_cuda_branch_on_the_device_only(target):
    model = nn.Linear(1, 1).cuda()
    x = torch.ones(1, device="cuda")
    on_device = [torch.device("cuda"), torch.device("cuda", 0), x.device, (x + 1).device, model.weight.device]
    on_device.append(torch.accelerator.current_accelerator())
    on_host = [torch.device("cpu"), x.cpu().device, torch.ones(1).device, model.cpu().weight.device]
    for name, guard in {**GUARDS, "f-string": lambda device: "cuda" in f"{device}"}.items():
        for _ in range(30):  # Python rewrites the bytecode of a function that runs often
            assert [guard(device) for device in on_device] == [True] * 6, name
            assert [guard(device) for device in on_host] == [False] * 4, name
    assert not any(guard(torch.device("meta")) for guard in GUARDS.values())


@pytest.mark.parametrize("where", ["cuda", "cpu"])
@pytest.mark.slow(target="npu")
def test_compiled_guards_agree_with_eager_ones(target, where):
    device = torch.device(where)
    x = torch.ones(1, device=device)

    def step(x):
        return x + 1, [guard(device) for guard in GUARDS.values()]

    torch.compiler.reset()
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    assert dict(zip(GUARDS, compiled(x)[1], strict=True)) == dict.fromkeys(GUARDS, where == "cuda")
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)


@pytest.mark.slow(target="npu")
def test_a_compiled_step_gets_its_autocast_also_after_a_graph_break(target):
    def step(x):
        kind = x.device.type
        with torch.autocast(kind, torch.bfloat16, enabled=kind == "cuda"):
            first = x @ x
        torch._dynamo.graph_break()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.device.type == "cuda"):
            return first.dtype, (x @ x).dtype

    x = torch.ones(2, 2, device="cuda")
    assert step(x) == torch.compile(step, backend="aot_eager")(x) == (torch.bfloat16, torch.bfloat16)


@pytest.mark.slow(target="npu")
@pytest.mark.needs("torch>=2.13")  # torch 2.7 cannot compile such a subclass
def test_compiled_code_may_read_the_cuda_version_and_a_subclasss_device(target):
    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    def step(x):
        return x + 1, x.device.type == "cuda", torch.version.cuda

    x = torch.ones(1, device="cuda").as_subclass(Subclass)
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    assert compiled(x)[1] and step(x)[1]
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)


def test_the_real_name_is_printed_recorded_and_still_equal(target, capsys):
    device = torch.device("cuda")
    print(device, device.type, f"{device} {device.type}", " " + str(device))
    assert capsys.readouterr().out.split() == [target.name] * 5
    config = {"a": device.type, "b": str(device)}
    assert json.dumps(config) == json.dumps(dict.fromkeys("ab", target.name))
    assert device.type == target.name and device.type in ("cpu", "npu") and repr(device).count(target.name) == 1


def test_a_name_with_an_index_is_that_device(target):
    accelerator = torch.accelerator.current_accelerator()
    rank = 0
    for device in (f"{accelerator}:{rank}", f"{accelerator.type}:0", torch.device(accelerator.type, rank)):
        x = torch.ones(1, device=device)
        assert x.device == torch.device(device) and x.is_cuda and str(x.device) == "cuda:0"


def test_what_the_script_keeps_is_a_plain_string(target):
    device = torch.device("cuda")
    kind, text = device.type, str(device)
    for config in ([kind, text], [device.type, str(device)], copy.deepcopy(vars(Trainer(device)))):
        assert yaml.safe_load(yaml.safe_dump(config)) == config and b"autopatch" not in pickle.dumps(config)
        torch.save(config, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == config


def test_the_name_can_be_passed_on_to_torch(target):
    device = torch.device("cuda")
    kind = device.type
    x = torch.ones(2, 2, device=kind)
    for context in (torch.autocast(kind), torch.autocast(device.type), torch.autocast(device_type=x.device.type)):
        with context:
            assert (x @ x).dtype == torch.float16
    assert torch.amp.GradScaler(kind).is_enabled() and torch.amp.GradScaler(device.type).is_enabled()
    assert torch.Generator(kind).device.type == target.name and torch.amp.is_autocast_available(kind)
    runtime = getattr(torch, device.type)
    assert runtime.max_memory_allocated() > 0
    with torch.random.fork_rng(devices=[0], device_type=kind):
        pass


@pytest.fixture
def module(tmp_path, monkeypatch):
    def load(name, source, folder="project"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path / folder)
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    return load


def test_a_library_hears_the_real_name(target, module):
    source = """
        def hears(device, kind):
            return device.type == "cuda", "cuda" in str(device), kind == "cuda"
    """
    library, device = module("a_library", source, "site-packages"), torch.device("cuda")
    heard = library.hears(device, device.type)
    assert heard == (False, False, False)


def test_a_branch_for_the_npu_wins(target, module):
    source = """
        def direct(device):
            if device.type == "cuda":
                return "cuda"
            elif device.type == "npu":
                return "npu"

        def stored(device):
            kind = device.type
            return "cuda" if kind == "cuda" else "npu" if kind == "npu" else None
    """
    ported, device = module("ported", source), torch.device("cuda")
    assert ported.direct(device) == ported.stored(device) == target.name.replace("cpu", "cuda")


def test_a_test_in_another_file_of_the_project_counts(target, module):
    module("precision", 'def is_gpu(kind):\n    return kind == "cuda"')
    source = """
        import precision

        def passed(device):
            return precision.is_gpu(device.type)

        def logged(device):
            kind = device.type
            return kind
    """
    caller, device = module("caller", source), torch.device("cuda")
    assert caller.passed(device) and caller.logged(device) == target.name


@pytest.mark.patched(alone=True, library="transformers")
def test_a_script_that_never_uses_cuda_stays_on_the_host():
    y = nn.Linear(1, 1)(torch.ones(1))
    assert [name for name, guard in GUARDS.items() if guard(y.device)] == []


@pytest.mark.patched(options=None, library="transformers")
def test_deactivate_restores_the_getters():
    import autopatch

    before = dict(vars(torch.device)), torch.Tensor.device
    autopatch.activate(device="cpu")
    assert "cuda" in str(torch.device("cuda"))
    autopatch.deactivate()
    assert (dict(vars(torch.device)), torch.Tensor.device) == before and str(torch.device("cpu", 1)) == "cpu:1"


def test_any_instruction_of_real_code_can_be_examined():
    """Bytecode differs between releases of Python, and an error here would stop a script at ``device.type``."""
    from autopatch.patches.torch import call_sites

    functions = [value for module in (ast, dataclasses) for value in vars(module).values() if inspect.isfunction(value)]
    places = [(one.__code__, step.offset) for one in functions for step in dis.get_instructions(one)]
    sites = [call_sites.at(*place) for place in random.Random(0).sample(places, 500)]
    assert {site.use.name for site in sites if site} >= {"KEPT", "PASSED"}
