"""The ``autopatch`` command."""
