"""Start, watch and end workers. Nothing here imports torch into the coordinator."""
