"""The compatibility packs as a user meets them. The tests of each fix lie with those of its library."""

import pytest

from support import ROOT, rule


def test_fingerprints_do_not_depend_on_the_run(project):
    """One patch has no name to be pickled by, and has been called a different number of times."""
    library = "def double(n): return 2 * n\nTABLE = {'triple': lambda n: 3 * n}"
    script = """
        import sys, datasets
        from library import TABLE, double

        triple = TABLE["triple"]
        for _ in range(int(sys.argv[1])):
            double(triple(1))
        rows = datasets.Dataset.from_dict({"n": [1, 2]})
        for function in (lambda row: {"m": row["n"]}, lambda row: {"m": double(triple(row["n"]))}):
            mapped = rows.map(function, num_proc=2)
            print(mapped._fingerprint, mapped["m"][0])
    """
    project.write({"library.py": library, "main.py": script})
    project.rules(rule("library.double"), rule('library.TABLE["triple"]'))
    stock = project.python("main.py", 0).words
    first, second = (project.start("runner", "--enable=compat-data", "main.py", calls).words for calls in (1, 5))
    assert first == second and first[:2] == stock[:2] and (first[3], stock[3]) == ("600", "6")


def test_on_cpu_as_a_rule(project):
    loader = "import torch\ndef load(): return torch.ones(1).device.type"
    project.write({"loader.py": loader}).rules(rule("loader.load", wrap="autopatch:on_cpu"))
    script = "import torch, loader\ntorch.set_default_device('meta')\nprint(loader.load(), torch.ones(1).device.type)"
    assert project.run(script).words == ["cpu", "meta"] and project.entry()["calls"] == 1


@pytest.mark.parametrize(
    ("device", "name", "verdict"),
    [
        ("npu", "compat-operators.contiguous-scatter-index", "on (device npu)"),
        ("cpu", "compat-data.map-on-cpu", "off: for npu and mindspore, and the device is cpu"),
        pytest.param(
            *("mindspore", "compat-data.masks", "off: needs transformers>=4.54.0.dev0,<5.0.0.dev0, and found 5."),
            marks=pytest.mark.needs("transformers>=5"),
        ),
        ("mindspore", "compat-data.whisper", "on (device mindspore)"),
        ("mindspore", "device-torch.tensor-cuda", "off: for npu and cpu"),
    ],
)
def test_explain_says_where_a_fix_is_needed(project, device, name, verdict):
    assert verdict in " ".join(project.autopatch("explain", "--device", device, name).words)


def test_the_porting_example(project, npu):
    folder = ROOT / "examples/porting"
    result = project.start("runner", "--strict", "--rules", folder / "port.toml", folder / "train.py", env=npu.env)
    assert result.words == ["sdpa", "npu", "(4,", "8)"]
    assert [entry["calls"] for entry in project.report()["rules"] if entry["id"].startswith("port.")] == [1] * 4
