"""The same as `hoi-jax eval`."""

import sys

from hoi_jax.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
