import sys

from torchspill.cli import main

sys.exit(main())
