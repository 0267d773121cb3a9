"""An evaluation's results, as a table of text."""

from collections.abc import Mapping
from typing import Any


def results_table(results: Mapping[str, Any]) -> str:
    rows = [[f"{results['task']}, {results['count']:,} items", results["model"]]]
    rows += [[name, f"{value:.4f}"] for name, value in results["metrics"].items()]
    if compared := results.get("compared"):
        rows[0] += [compared["model"], "difference", f"{results['confidence']:.0%} interval"]
        for row in rows[1:]:
            if found := results["differences"].get(row[0]):
                interval = "{:+.4f} to {:+.4f}".format(*found["interval"]) if found["interval"] else "none"
                row += [f"{compared['metrics'][row[0]]:.4f}", f"{found['difference']:+.4f}", interval]
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows
    )
