"""Applies rules to modules as they load. It knows no ML library: a subclass of ``host.Host`` supplies that policy."""
