"""The import hook and its rule table. It imports no machine-learning library."""
