"""The Hydra config groups, loaded as `pkg://sweep.conf`."""
