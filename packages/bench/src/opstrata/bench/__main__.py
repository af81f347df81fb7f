"""`python -m opstrata.bench` is the `opstrata` command."""

from opstrata.harness.command import main

if __name__ == "__main__":
    main()
