"""Plot the losses of a winner's proof beside the untouched run's."""

from matplotlib.ticker import MaxNLocator

from sweep.records.notes import Proof

from ..blocks import Plot
from .canvas import COLOURS, GREY, finish, new_axes


def proof_plot(proof: Proof) -> Plot:
    axes, steps = new_axes("Step", "Loss", height=3), range(1, proof.steps + 1)
    axes.plot(steps, proof.untouched_losses, color=GREY, linewidth=5, label="untouched")
    axes.plot(steps, proof.losses, color=COLOURS[0], marker="o", markersize=3, label="the winner")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(axes, "proof", "Losses from the same weights and data")
