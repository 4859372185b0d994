"""`python -m multibox`, which is also how `torchrun` starts it."""

from multibox.cli.app import main

if __name__ == "__main__":
    main()
