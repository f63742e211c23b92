import sys

from jitgemm.cli.main import main

sys.exit(main())
