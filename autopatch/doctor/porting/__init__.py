"""Makes the porting report of ``autopatch doctor train.py``.

The project's code is read and never run. Libraries are really imported, under autopatch, so that what the report calls
served is what a run would get.
"""
