"""The tables in docs/, which are for the newest transformers. A sweep on an older one is measured against them."""

import re
from pathlib import Path

import transformers
from packaging.version import Version

DOCS = Path(__file__).resolve().parents[2] / "docs"
LEAST_SHARE = 0.9


def version_of(table):
    found = table.exists() and re.search(r"Generated with transformers (\S+)", table.read_text())
    return found[1] if found else None


def is_newer(table):
    return bool(table and version_of(table)) and Version(version_of(table)) > Version(transformers.__version__)


def refuse_to_overwrite(parser, table):
    if is_newer(table):
        parser.error(f"{table} is for transformers {version_of(table)}, and this is {transformers.__version__}")


def runnable(results, table):
    """On an older release, without the types that stock cannot run. They still count against the share."""
    return {name: row for name, row in results.items() if row["cases"] or row.get("causes") or not is_newer(table)}


def rows(table):
    """Each type's cells, by the titles of the columns."""
    lines = [line for line in table.read_text().splitlines() if line.startswith("| ")]
    titles, *cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(titles, row, strict=True)) for row in cells}


def keeps_enough(table, title, there, here):
    """Prints the share of the types that pass ``there``, in the table, which also do ``here``: a bool for each type."""
    wanted = [name for name, row in rows(table).items() if name in here and there(row)]
    lost = [name for name in wanted if not here[name]]
    share = 1 - len(lost) / max(len(wanted), 1)
    counts = f"{len(wanted) - len(lost)} of the {len(wanted)} types of transformers {version_of(table)} that exist here"
    print(f"{title}: {counts} ({share:.1%})." + f" Not: {' '.join(lost)}" * bool(lost))
    return share >= LEAST_SHARE
