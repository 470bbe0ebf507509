"""What every other layer may use: errors, types, counters, and facts about this process. It imports no library."""
