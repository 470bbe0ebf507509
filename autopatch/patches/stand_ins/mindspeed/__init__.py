"""Stands in for MindSpeed where that is not installed. It serves ``megatron_adaptor`` and ``patch_utils``."""

import sys

from autopatch.patches import context

if suite := next((name for name in ("mindspeed_llm", "mindspeed_mm") if name in sys.modules), None):
    raise context.refusal(
        "device-mindspeed.mindspeed",
        f"{suite} is built on MindSpeed's own code, which is not installed. Run the launch script in a checkout of "
        "Megatron-LM, whose pretrain_gpt.py takes MindSpeed's flags under autopatch.",
    )
