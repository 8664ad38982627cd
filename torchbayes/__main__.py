import sys

from torchbayes.cli import main

if __name__ == "__main__":
    sys.exit(main())
