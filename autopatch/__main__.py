"""Runs the command line for ``python -m autopatch``."""

import os
import sys

if __name__ == "__main__":
    # -m puts the working directory on the path, where a user's file could hide a module that we need.
    if sys.path and sys.path[0] == os.getcwd():
        del sys.path[0]
    from autopatch.cli.main import main

    sys.exit(main())
