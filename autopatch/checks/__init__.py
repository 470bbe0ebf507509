"""``--check``: runs a kernel and the original on copies of a call's inputs, and compares them."""
