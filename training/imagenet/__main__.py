import sys

from .._errors import run_and_exit
from .cli import main

if __name__ == "__main__":
    run_and_exit(lambda: main(sys.argv[1:]))
