"""Megatron's random-number tracker, where the CPU's generator is also the device's."""

from __future__ import annotations

import logging
from types import ModuleType

from autopatch.patches import context


def drop_false_alarm(module: ModuleType) -> None:
    def is_real(record: logging.LogRecord) -> bool:
        return record.msg != "CPU RNG state changed within GPU RNG context"

    logger = logging.getLogger(module.__name__)
    context.assign(logger, "filters", [*logger.filters, is_real])
