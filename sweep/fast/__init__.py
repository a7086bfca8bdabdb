"""Holds only the name by which saved configs refer to the Muon optimizer."""
