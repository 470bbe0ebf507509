"""Records losses and gradients inside the script's ranks. The ``rules.toml`` in this folder installs it."""
