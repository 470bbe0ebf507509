"""Applies rules to modules as they load. It could patch any Python program; ``host.Host`` is how one adapts it."""
