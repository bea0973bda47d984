"""Makes `python -m stackwise` the same as the `stackwise` command."""

import sys

from stackwise.cli import main

if __name__ == "__main__":
    sys.exit(main())
