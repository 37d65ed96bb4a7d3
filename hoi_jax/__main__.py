from hoi_jax.cli import main

main()
