"""What runs inside the script's ranks, put there by ``rules.toml``."""
