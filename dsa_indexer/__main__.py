import sys

from dsa_indexer.cli import main

if __name__ == "__main__":
    sys.exit(main())
