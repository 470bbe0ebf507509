"""``autopatch verify``: a few steps of a script with the rules that it needs, and with all of them."""
