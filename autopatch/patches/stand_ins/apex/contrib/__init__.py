"""Holds the parts of Apex's contrib package that are served."""
