"""`python -m tfpar`, the same as the `tfpar` command."""

import sys

from tfpar.cli.main import main

sys.exit(main())
