import sys

from tile_conformance.command import main

sys.exit(main())
