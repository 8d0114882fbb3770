"""`python -m fedjax_unlearn` is the same as `fedjax-unlearn`."""

import sys

from fedjax_unlearn.cli import main

if __name__ == "__main__":
    sys.exit(main())
