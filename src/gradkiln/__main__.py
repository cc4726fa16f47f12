import sys

from gradkiln.cli import main

sys.exit(main())
