"""From records to tables, plots and reports. Installed as `sweep.analysis`; imports no torch."""
