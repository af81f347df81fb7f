"""`python -m opstrata.bench` is the `opstrata` command."""

from opstrata.bench.cli import main

if __name__ == "__main__":
    main()
