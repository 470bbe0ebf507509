"""Holds the loss of Liger's model code. Its rewritten ``forward`` methods are not served."""
