"""The same as `hoi-jax train`."""

import sys

from hoi_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
