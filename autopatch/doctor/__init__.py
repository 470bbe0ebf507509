"""``autopatch doctor``: whether every rule fits the installed libraries, before any training."""
