import sys

from kvx.eval._cli import main

sys.exit(main())
