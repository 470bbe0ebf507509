"""The code that the rules in ``rules/`` name, one folder for each library."""
