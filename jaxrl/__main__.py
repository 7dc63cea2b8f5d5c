"""`python -m jaxrl`."""

from jaxrl.experiments.cli import main

if __name__ == "__main__":
    main()
