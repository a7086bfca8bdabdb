"""From a command line to checked configurations, through Hydra."""
