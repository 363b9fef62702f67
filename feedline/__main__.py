"""``python -m feedline``."""

import sys

from feedline._cli import main

if __name__ == "__main__":
    sys.exit(main())
