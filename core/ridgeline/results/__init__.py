"""Analysis of runs: labels, curves, fall statistics, tables, statistics and reports."""
