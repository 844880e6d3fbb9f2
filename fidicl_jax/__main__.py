import sys

from fidicl_jax.cli.main import main

sys.exit(main())
