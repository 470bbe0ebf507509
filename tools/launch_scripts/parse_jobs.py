"""Puts the command lines in the JSON file that --jobs names through Megatron's argument parsing, in this one process.

It runs under autopatch, with Megatron-LM on the path. For each it writes two errors to parsed.json, or null for none:
the one that keeps it from being parsed, and any that Megatron's own checks of the parsed arguments raise.
"""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from megatron.training import arguments

from autopatch import AutopatchError


def parse(words: list[str], ranks: int, variables: dict[str, str]) -> tuple[str | None, str | None]:
    sys.argv[1:] = words
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    os.environ.update(variables, WORLD_SIZE=str(ranks))
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        try:
            args = arguments.parse_args()
        except SystemExit:
            return errors.getvalue().rpartition(": error: ")[2].strip(), None
        except Exception as error:
            return str(error), None
        try:
            arguments.validate_args(args, {"tokenizer_type": "GPT2BPETokenizer"})
        except AutopatchError as error:
            return str(error), None
        except Exception as error:
            return None, f"{type(error).__name__}: {error}"
    return None, None


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[-1]).read_text())
    Path("parsed.json").write_text(json.dumps([parse(*job) for job in jobs]))
