import sys

from neuro_hw.cli import main

if __name__ == "__main__":
    sys.exit(main())
