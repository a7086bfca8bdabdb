"""Turn records into tables, plots and reports.

The package is installed as `sweep.analysis`, and never imports torch.
"""
