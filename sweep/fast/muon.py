"""Saved configs name the optimizer by this path, so it must stay importable."""

from sweep.speed.muon import MuonWithAdamW

__all__ = ["MuonWithAdamW"]
