"""All that `ampcheck run` and `ampcheck report` print about a run."""

from rich.console import Console

from ampcheck._reports.findings import print_baseline, print_diagnostics, print_findings, totals
from ampcheck._reports.properties import interpreted_lines, property_lines
from ampcheck._reports.summary import print_summary
from ampcheck._reports.tables import print_ranking, print_tables
from ampcheck._reports.text import print_wrapped
from ampcheck._results.review import Review


def print_review(console: Console, review: Review, brief: bool) -> None:
    if results := review.run.results:
        (print_summary if brief else print_tables)(console, results)
        print_findings(console, review, brief)
        print_diagnostics(console, results)
        print_ranking(console, results)
        for line in interpreted_lines(results) + property_lines(results):
            print_wrapped(console, line, "")
        console.print(totals(results))
    if review.has_baseline:
        print_baseline(console, review)
