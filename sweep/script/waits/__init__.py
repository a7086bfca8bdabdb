"""Under `data.non_blocking`, the host does not wait for the GPU where the result is the same."""
