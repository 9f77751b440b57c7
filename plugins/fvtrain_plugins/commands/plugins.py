"""List the installed plugins, or show one's hooks and options."""

from argparse import ArgumentParser

from fvtrain_plugins.describe import describe_plugins


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain plugins", description=__doc__)
    parser.add_argument("name", nargs="?", metavar="NAME")
    print("\n".join(describe_plugins(parser.parse_args(arguments).name)))
