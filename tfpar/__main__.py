"""`python -m tfpar`, the same as the `tfpar` command."""

from tfpar.cli.main import main

raise SystemExit(main())
