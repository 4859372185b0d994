"""Self-contained HTML reports on a dataset or an evaluation."""
