"""`python -m lmworker`."""

from lmworker.cli import main

main(prog_name="lmworker")
