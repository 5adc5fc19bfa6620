"""`flwr-split keygen`."""

import argparse

ABOUT = "Make the secret key that the sites share for encrypted training."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("file", metavar="FILE", help="where to write the key; it must not exist")


def execute(arguments: argparse.Namespace) -> int:
    """Write the key, say how to use it, and return the exit status."""
    from flwr_split.privacy.keys import SiteKey

    key = SiteKey.generate(arguments.file)
    print(f"Wrote {arguments.file}, a key with the fingerprint {key.fingerprint}.")
    print("Copy it to every site by a private route, and start each SuperNode with:")
    print(f"  --node-config 'key-file=\"{arguments.file}\"'")
    print("Never give it to the server. Keep a copy: nothing else opens the encrypted weights.")
    return 0
