"""`python -m slicenn`, which is the same as the command `slicenn`."""

from slicenn._cli import main

if __name__ == "__main__":
    main(prog_name="slicenn")
