"""A small project with private code that a port to Ascend has to change. Nothing in it knows of autopatch."""
