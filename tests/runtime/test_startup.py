"""Children are patched once, and other Python processes come to no harm."""

import json
import os
import shutil
import signal
import subprocess
import sys
import venv

import pytest

from support import ROOT, SITE, clean_environment, execute, rule

F = "def f(): return 1\n"
SHOW = "import a; print(a.f())"


def namespaces(*kinds):
    """The command that runs a program in new namespaces of these kinds."""
    command = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), *kinds]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow new namespaces")
    return command


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_multiprocessing_and_subprocess(project, mode, method):
    project.write({"a.py": F}).rules(rule("a.f"))
    script = f"""
        import multiprocessing, subprocess, sys
        import a
        def work(_): return a.f()
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                print(*pool.map(work, range(2)), flush=True)
            subprocess.run([sys.executable, "-c", {SHOW!r}])
            subprocess.run([sys.executable, "-m", "autopatch", "-c", {SHOW!r}])
    """
    result = project.run(script, mode)
    assert result.words == ["10"] * 4 and result.err.count("autopatch:") == 1


def test_ray_workers(project):
    project.write({"a.py": F}).rules(rule("a.f"))
    script = """
        import fcntl, socket, struct, tempfile
        set_flags, up = 0x8914, 0x41
        fcntl.ioctl(socket.socket(), set_flags, struct.pack("16sH22x", b"lo", up))
        import ray
        @ray.remote
        def work():
            import a
            return a.f()
        with tempfile.TemporaryDirectory() as folder:
            ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80_000_000, _temp_dir=folder,
                     _node_ip_address="127.0.0.1", log_to_driver=False)
            print(*ray.get([work.remote(), work.remote()]))
            ray.shutdown()
    """
    project.write({"main.py": script})
    # Ray looks around the network as it starts; in a namespace of its own it has loopback alone.
    command = [*namespaces("--net"), sys.executable, "-m", "autopatch", "--rules", "rules.toml", "main.py"]
    variables = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
    assert execute(command, project.folder, variables).words[-2:] == ["10", "10"]


@pytest.mark.parametrize("broken", [False, True])
def test_another_sitecustomize_still_runs_once(project, mode, broken):
    theirs = "import os; os.environ['RAN'] = os.environ.get('RAN', '') + str(os.getpid()) + ' '\nMARK = 5\n"
    project.write({"a.py": F, "other/sitecustomize.py": theirs + "import nowhere" * broken}).rules(rule("a.f"))
    script = """
        import a, os, sys
        print(a.f(), len(os.environ["RAN"].split()), getattr(sys.modules.get("sitecustomize"), "MARK", 0))
    """
    result = project.run(script, mode, env={"PYTHONPATH": project.folder / "other"})
    interpreters = 1 if mode == "pythonpath" else 2  # the command line is an interpreter of its own
    assert result.words == ["10", str(interpreters), "0" if broken else "5"]
    assert ("No module named 'nowhere'" in result.err) == broken


def test_two_copies_of_our_sitecustomize_patch_once(project):
    project.write({"a.py": F, "copy/sitecustomize.py": (SITE / "sitecustomize.py").read_text(), "copy/kept.py": ""})
    project.rules(rule("a.f"))
    assert project.run(SHOW + "; import kept", env={"PYTHONPATH": project.folder / "copy"}).words == ["10"]


@pytest.mark.parametrize("where", ["import", "wrap"])
def test_rule_code_that_starts_a_python_child(project, mode, where):
    own = f"""
        import os, subprocess, sys
        def child():
            depth = int(os.environ.get("DEPTH", 0))
            assert depth < 3, "recursion"
            subprocess.run([sys.executable, "-c", {SHOW!r}], env={{**os.environ, "DEPTH": str(depth + 1)}}, check=True)
        {"child()" if where == "import" else ""}
        def wrap(f):
            {"child()" if where == "wrap" else ""}
            return lambda: f() * 10
    """
    project.write({"a.py": F, "own.py": own}).rules(rule("a.f", wrap="own:wrap"))
    script = f"import a, subprocess, sys; print(a.f(), flush=True); subprocess.run([sys.executable, '-c', {SHOW!r}])"
    assert project.run(script, mode).words == ["1", "10"] * 2  # its own child alone goes without the rule


def test_idle_process_loads_next_to_nothing_and_says_nothing(project):
    code = "import sys; print(*sys.modules)"
    plain = project.python("-c", code)
    idle = project.python("-c", code, env={"PYTHONPATH": SITE})
    ours = {"sitecustomize", "atexit", "autopatch", "autopatch._gate"}
    assert set(idle.words) - set(plain.words) <= ours and "autopatch" in idle.words
    assert idle.err == ""


def test_rule_file_that_changes_is_read_again_by_children(project):
    project.write({"a.py": F, "b.py": F}).rules(rule("a.f"))
    script = """
        import pathlib, subprocess, sys
        rules = pathlib.Path("rules.toml")
        rules.write_text(rules.read_text().replace("a.f", "b.f") + "\\n")
        subprocess.run([sys.executable, "-c", "import b; print(b.f())"])
    """
    assert project.run(script, "runner", env={"AUTOPATCH_REPORT": ""}).words == ["10"]


def test_switched_off(project, mode):
    project.write({"a.py": F}).rules(rule("a.f"))
    result = project.run("import autopatch; autopatch.activate(); " + SHOW, mode, env={"AUTOPATCH": 0})
    assert (result.words, result.err) == (["1"], "")
    assert not (project.folder / "report.json").exists()


def test_start_up_line(project, mode):
    project.write({"a.py": F}).rules(rule("a.f"))
    variables = {"AUTOPATCH_DEVICE": "cpu"}
    (line,) = project.run(SHOW, mode, env=variables).ok().err.splitlines()
    assert line.startswith("autopatch: device cpu, ") and line.endswith("(1 of your own)")
    assert project.run(SHOW, mode, env={**variables, "RANK": 1}).ok().err == ""
    assert "applied toy.r1 to a.f" in project.run(SHOW, mode, env={"AUTOPATCH_LOG": "verbose"}).ok().err


def test_interpreter_without_our_dependencies_is_not_harmed(project):
    venv.create(project.folder / "bare")
    python = project.folder / "bare/bin/python"
    project.write({"torch.py": ""})
    idle = execute([python, "-c", "print('ran')"], project.folder, {"PYTHONPATH": SITE, "AUTOPATCH_DEVICE": "npu"})
    assert (idle.words, idle.err) == (["ran"], "")
    watched = execute([python, "-c", "import torch; print('ran')"], project.folder, {"PYTHONPATH": SITE})
    assert watched.words == ["ran"] and "nothing is patched" in watched.err and "wrapt" in watched.err
    runner = execute([python, "-m", "autopatch", "-c", "print('ran')"], project.folder, {"PYTHONPATH": ROOT})
    assert (runner.status, runner.out) == (2, "") and "wrapt" in runner.err


def test_exec_leaves_signals_as_a_shell_would(project):
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert project.autopatch("exec", "--", *ignored).words == execute(ignored, project.folder).words


def test_exec_of_a_command_that_cannot_run(project):
    assert project.autopatch("exec", "--", "no-such-program").status == 127
    assert project.autopatch("exec", "--", "./fixes.py").status == 126


def test_dockerfile_entrypoint_as_process_1(project):
    line = next(line for line in (SITE / "Dockerfile").read_text().splitlines() if line.startswith("ENTRYPOINT"))
    entrypoint = json.loads(line.removeprefix("ENTRYPOINT"))
    script = """
        import a, os, signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
        print(os.getpid(), a.f(), os.readlink("/proc/self"), flush=True)
        sys.stdin.read()
    """
    project.write({"a.py": F, "main.py": script}).rules(rule("a.f"))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with subprocess.Popen(
        [*namespaces("--pid", "--fork", "--kill-child"), *entrypoint, "python", "main.py"],
        cwd=project.folder,
        env=clean_environment(AUTOPATCH_RULES="rules.toml", AUTOPATCH_REPORT="report.json", PATH=path),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as container:
        inner_id, value, outer_id = map(int, container.stdout.readline().split())
        assert (inner_id, value) == (1, 10)
        os.kill(outer_id, signal.SIGTERM)
        assert container.wait(60) == 42
    assert project.entry()["calls"] == 1


@pytest.mark.parametrize(("version", "is_off"), [("4.56.2", True), ("4.57.0", False)])
def test_the_start_up_line_names_a_pack_that_a_version_turns_off(project, version, is_off):
    metadata = f"Name: transformers\nVersion: {version}\n"  # the line comes before it is imported
    project.write({"a.py": F, f"transformers-{version}.dist-info/METADATA": metadata}).rules(rule("a.f"))
    variables = {"AUTOPATCH_DEVICE": "cpu", "PYTHONPATH": project.folder}
    (line,) = project.run(SHOW, env=variables).ok().err.splitlines()
    words = f"; kernels-transformers is off: it needs transformers>=4.57, and found {version}"
    assert line.startswith("autopatch: device cpu, ") and (words in line) == ("is off" in line) == is_off
