"""`python -m analysis RUN...` in a checkout is `python -m sweep report RUN...`."""

import sys

from sweep.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
