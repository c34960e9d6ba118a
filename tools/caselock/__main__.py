"""`python -m caselock`."""

from caselock.cli.main import main

main()
