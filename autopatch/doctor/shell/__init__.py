"""Works out the commands that a bash script would start, without running any. ``launches.read`` is the way in.

``syntax`` parses, ``expansion`` and ``conditions`` evaluate words and tests, and ``interpreter`` follows one path
through the script. The parser is our own because bashlex has no arrays, shlex forgets how a word was quoted, and
tree-sitter-bash rejects one in fifteen of MindSpeed's valid scripts.
"""
