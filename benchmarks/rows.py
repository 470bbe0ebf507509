"""Prints the Markdown tables that ``write_page.py`` copies from a benchmark's stdout into the page."""


def header(*titles):
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def duration(seconds):
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def mebibytes(size):
    return f"{size / 2**20:,.0f} MiB"
