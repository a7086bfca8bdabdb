"""Where the kernel cannot redirect a trial's writes, these patches redirect those of Python."""
