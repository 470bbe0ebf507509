"""Holds errors, types, counters and facts about this process, for all other layers. It imports no ML library."""
