"""Whatever goes wrong around it, the script keeps its output and its exit status."""

import os
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from autopatch.base.errors import UsageError
from autopatch.table.options import Options
from autopatch.table.rule_files import read_pack
from autopatch.table.rules import Target
from autopatch.table.table import Table
from support import ROOT, execute, rule, rule_file

F = "def f(): return 1\n"
SCRIPT = "import a, sys\nprint(a.f())\nsys.exit(3)"
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))


@pytest.fixture
def toy(project):
    return project.write({"a.py": F}).rules(rule("a.f"))


@pytest.mark.parametrize("path", ["/dev/full", "/proc/report.json", "a.py/report.json", "n" * 300, "loop"])
def test_a_report_that_cannot_be_written(toy, mode, path):
    (toy.folder / "loop").symlink_to("loop/inside")
    result = toy.run(SCRIPT, mode, env={"AUTOPATCH_REPORT": path, "AUTOPATCH_STRICT": 1})
    assert (result.status, result.out) == (3, "10\n")
    assert "cannot write the report" in result.err and "Traceback" not in result.err


def test_a_disk_that_fills_up_keeps_the_last_report(toy):
    toy.run(SCRIPT)
    before = sorted(os.listdir(toy.folder)), toy.report()
    result = toy.run("import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))\n" + SCRIPT)
    assert (result.status, result.out) == (3, "10\n") and "cannot write the report" in result.err
    assert (sorted(os.listdir(toy.folder)), toy.report()) == before


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
@pytest.mark.parametrize("start", ["-m autopatch -v", "-m autopatch exec -v -- $0"])
def test_our_messages_have_nowhere_to_go(toy, redirection, start):
    toy.write({"main.py": SCRIPT})
    command = ["sh", "-c", f"$0 {start} main.py {redirection}", sys.executable]
    result = execute(command, toy.folder, {"AUTOPATCH_RULES": "rules.toml", "AUTOPATCH_REPORT": "/dev/full"})
    assert (result.status, result.out) == (3, "10\n")


@pytest.mark.parametrize("where", ["after the import", "in the import", "in the rule's code"])
@pytest.mark.parametrize("has_handler", [False, True])
def test_sigterm(toy, mode, where, has_handler):
    kill = "import os; os.kill(os.getpid(), 15)\n"
    toy.write({"a.py": F + kill * (where == "in the import")})
    toy.write({"own.py": kill * ("rule" in where) + "from fixes import times_ten"})
    handler = "signal.signal(15, lambda *_: (print('saved'), sys.exit(7)))\n" * has_handler
    script = f"import signal, sys\n{handler}print('begun', flush=True)\nimport a\n{kill}print('went on')"
    result = toy.rules(rule("a.f", wrap="own:times_ten")).run(script, mode)
    assert (result.status, result.out) == ((7, "begun\nsaved\n") if has_handler else (-signal.SIGTERM, "begun\n"))
    assert (toy.folder / "report.json").exists() == has_handler


@pytest.mark.needs("transformers>=4.57")
def test_a_killed_rank_ends_its_group(project):
    script = """
        import os, torch, transformers
        torch.manual_seed(0)
        sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
        config = transformers.LlamaConfig(**sizes)
        model, ids = transformers.LlamaForCausalLM(config), torch.ones(1, 9).long()
        for step in range(2):
            loss = model(ids, labels=ids).loss
            if step and os.environ["RANK"] == "1":
                os.kill(os.getpid(), 9)
            loss.backward()
            print("step", step)
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2, "AUTOPATCH_CP": 2}

    def rank(number):  # with no launcher, which would end the other rank for us
        return project.start("runner", "main.py", env={**job, "RANK": number, "LOCAL_RANK": number})

    project.write({"main.py": script})
    with ThreadPoolExecutor() as pool:
        survivor, killed = pool.map(rank, range(2))
    assert (killed.status, survivor.status, survivor.out) == (-signal.SIGKILL, 1, "step 0\n")
    assert project.report()["rank"] == 0


def test_32_threads_import_one_graph_in_different_orders(project):
    for seed in range(3 * ROUNDS):
        rng = random.Random(seed)
        for n in range(24):
            imports = "".join(f"from m{k} import f as f{k}\n" for k in rng.sample(range(n), min(n, 3)))
            project.write({f"m{n}.py": f"import time\n{F}time.sleep({rng.random() / 500})\n{imports}"})
        project.rules(
            *(rule(f"m{n}.f", wrap=wrap) for n in range(24) for wrap in ("fixes:times_ten", "fixes:plus_one"))
        )
        script = """
            import random, sys, threading
            sys.setswitchinterval(1e-5)
            barrier, results = threading.Barrier(32), []
            def work(seed):
                barrier.wait()
                for n in random.Random(seed).sample(range(24), 24):
                    results.append({f() for name, f in list(vars(__import__(f"m{n}")).items()) if name[0] == "f"})
            threads = [threading.Thread(target=work, args=(n,)) for n in range(32)]
            for thread in threads: thread.start()
            for thread in threads: thread.join()
            print(len(results), *set().union(*results))
        """
        assert project.run(script, timeout=60, env={"PYTHONDONTWRITEBYTECODE": 1}).words == ["768", "11"], seed


FORK = "import os\nchild = os.fork()\nif child: os.waitpid(child, 0)\n"


@pytest.mark.parametrize("where", ["a.py", "own.py", "wrap"])
def test_a_fork_inside_an_import(project, mode, where):
    wrap = f"import fixes\ndef wrap(f):\n    exec({FORK * (where == 'wrap')!r})\n    return fixes.times_ten(f)"
    project.write({"a.py": FORK * (where == "a.py") + F, "own.py": FORK * (where == "own.py") + wrap})
    result = project.rules(rule("a.f", wrap="own:wrap")).run(SCRIPT, mode, timeout=60)
    assert (result.status, result.out, project.entry()["calls"]) == (3, "10\n10\n", 1)


@pytest.mark.parametrize("where", ["a.py", "wrap"])
def test_a_fork_while_another_thread_is_importing(project, where):
    """That thread is not in the child, so nothing that it holds is ever released there."""
    pause = "import meet; meet.inside.set(); meet.forked.wait(20)\n"
    wrap = f"import fixes\ndef wrap(f):\n    exec({pause * (where == 'wrap')!r})\n    return fixes.times_ten(f)"
    project.write({"a.py": F + pause * (where == "a.py"), "b.py": F, "own.py": wrap})
    project.write({"meet.py": "from threading import Event; inside, forked = Event(), Event()"})
    script = """
        import meet, os, signal, threading
        thread = threading.Thread(target=__import__, args=("a",))
        thread.start()
        meet.inside.wait(20)
        if not (child := os.fork()):
            signal.alarm(20)
            import b
            print(b.f(), flush=True)
            os._exit(5)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        meet.forked.set()
        thread.join()
        import a
        print(a.f())
    """
    assert project.rules(rule("a.f", wrap="own:wrap"), rule("b.f")).run(script, timeout=60).words == ["10", "5", "10"]


PIECES = [
    *"[]{}\"'=.,:#\n\\ *-_0", "[[rule]]", "[[setting]]", "[settings]", "[pack]", "[rule.when]", "true", "1e999", "nan",
    "1979-05-27", "9" * 5000, "\x00", "\u0661", "\u00b2", "\ufeff", "\U0001f600", "a.b", '["k"]', "__init__",
]  # fmt: skip
VALUES = [
    "true", "0", "-1", "2", "1.5", "nan", "inf", '""', '" "', '"a"', '"a.b"', '"a:b"', '"a.b[\'k\']"',
    '"\\u0000"', '"*"', "[]",
    "[1]", "[[]]", '["a.b", "a.b"]', "[{}]", "{}", "{ a = 1 }", '{ a = ">" }', '{ "" = "" }', "{ a = { b = [] } }",
    '{ "a.b" = [1] }', "{ cp.a = 0 }", "1979-05-27", '"~nobody/x"', '"cp.a"', '"[a"',
]  # fmt: skip


def mutated(rng, text):
    lines = text.split("\n")
    for _ in range(rng.randint(1, 3)):
        n, kind = rng.randrange(len(lines)), rng.random()
        if kind < 0.55 and " = " in lines[n]:
            lines[n] = f"{lines[n].partition(' = ')[0]} = {rng.choice(VALUES)}"
        elif kind < 0.75:
            lines[n] = rng.choice(["", *lines])
        else:
            cut = rng.randint(0, len(lines[n]))
            lines[n] = lines[n][:cut] + rng.choice(PIECES) + lines[n][cut + rng.randint(0, 3) :]
    return "\n".join(lines)


def test_any_rule_file_is_read_or_refused_by_name(tmp_path, monkeypatch):
    every_key = rule(
        "a.f", requires={"a": ">1"}, device=["cpu"], when={"s": 1}, aliases="names", optional=True, check=True
    )
    options = (
        'device = "cpu"\nenable = ["toy"]\ndisable = []\ncp = 2\nreport = "r"\nstrict = true\nlog = "quiet"\ns = 1'
    )
    whole = rule_file(
        {**every_key, "relies_on": {"a:f": ["0"]}, "why": ""},
        {"targets": ["a.g", 'a.T["k"]'], "replace": "b:c", "override": True},
        tail=f'[[setting]]\nname = "s"\ndefault = 1\n[settings]\n{options}\ncheck = true',
    )
    built_in = [read_pack(str(ROOT / "rules/compat-launch.toml"), built_in=True)]
    monkeypatch.setattr("autopatch.table.table._built_in_packs", lambda: list(built_in))  # not all, 4,000 times
    path, rng, accepted = tmp_path / "fuzzed.toml", random.Random(0), 0
    for _ in range(4000 * ROUNDS):
        path.write_text(text := mutated(rng, whole), encoding="utf-8")
        try:
            table = Table(Options(rules=(str(path),)))
            accepted += 1
            assert "\0" not in "".join(table.options.as_environment().values()), text
        except UsageError as error:
            assert path.name in str(error), text
    assert accepted > 100


def test_any_target_is_parsed_whole_or_refused():
    rng, accepted = random.Random(0), 0
    for _ in range(20000 * ROUNDS):
        text = "".join(
            rng.choices(["a", "b1", ".", ".", ":", '["k"]', "['[.]']", rng.choice(PIECES)], k=rng.randint(0, 6))
        )
        try:
            target = Target.parse(text)
        except ValueError as error:
            assert "is not a target" in str(error)
            continue
        accepted += 1
        path, _, key = text.partition("[")
        assert target.path == path.replace(":", ".") and all(part.isidentifier() for part in target.parts)
        assert target.key == (key[1:-2] if key else None) and target.possible_modules()[0] == target.parts[0]
    assert accepted > 1000
