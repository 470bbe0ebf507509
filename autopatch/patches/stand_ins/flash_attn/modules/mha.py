"""flash-attn's attention layers are not served. Programs also import its attention functions from here."""

from autopatch.patches.stand_ins import unserved

from .. import *  # noqa: F403

__getattr__ = unserved.names(
    "device-flash-attn.flash-attn-2",
    __name__,
    "Replace the layer with a rule of your own.",
    lambda name: name.endswith(("MHA", "Attention")),
)
