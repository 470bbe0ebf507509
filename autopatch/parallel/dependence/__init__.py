"""Works out from its operators, and not from values, which tokens each number that some code computes depends on.

Each element of each tensor has a shadow: an integer with a bit for each token. An operator's rule gives the shadows of
its results from those of its operands. An operator without a rule makes everything depend on everything.
"""

from autopatch.parallel.dependence.shadows import Doubt
from autopatch.parallel.dependence.tracker import Tracker

__all__ = ["Doubt", "Tracker"]
