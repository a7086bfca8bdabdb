"""Replay the passes of a script's model, and its optimizer's update, as CUDA graphs.

The script's own code around them runs as before, and gets copies of what a graph writes. Whatever
a replay could get wrong runs eagerly.
"""
