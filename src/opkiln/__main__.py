import sys

from opkiln._cli import main

sys.exit(main())
