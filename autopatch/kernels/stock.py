"""How a kernel says no."""


class Stock(str):
    """The reason to leave this call to the original."""
