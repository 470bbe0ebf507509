"""Under --cp, one rank can read a training step's logits after the other has finished its script."""

import socket

import pytest

from forks import Interpreter
from support import Project

pytestmark = pytest.mark.needs("transformers>=4.57")
# It starts its own ranks, so rank 0 holds the store, and no rank runs atexit.
SCRIPT = """
    import os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp, transformers
    from autopatch.parallel import shelf

    def main(rank, port, reader, linger):
        shelf._LINGER_SECONDS = linger
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        torch.manual_seed(0)
        sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
        model, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), torch.randint(50, (2, 19))
        with torch.no_grad():
            expected = model(ids, use_cache=True).logits
        output = model(ids, labels=ids)
        output.loss.backward()
        dist.destroy_process_group()
        if rank == reader:
            time.sleep(3)
            was_handed_over = bool(output.logits.origin.hidden_states.memory.fetch.received)
            torch.testing.assert_close(output.logits, expected)
            print("read", was_handed_over, flush=True)

    mp.start_processes(main, (sys.argv[1], int(sys.argv[2]), float(sys.argv[3])), 2, start_method="fork")
"""


@pytest.mark.parametrize(
    ("reader", "linger", "printed"),
    [
        pytest.param(1, 1.0, "read True", id="after the store's rank has gone"),
        pytest.param(0, 60.0, "read False", id="while the other lingers", marks=pytest.mark.slow),
        pytest.param(-1, 600.0, "", id="no reader, and no wait", marks=pytest.mark.slow),
    ],
)
def test_logits_outlive_a_rank(tmp_path, reader, linger, printed):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    project = Project(tmp_path)
    project.write({"main.py": SCRIPT})
    result = project.fork(Interpreter(options=("--cp=2",)), "main.py", port, reader, linger, timeout=100).ok()
    assert result.out.strip() == printed
    assert "TCPStore" not in result.err
