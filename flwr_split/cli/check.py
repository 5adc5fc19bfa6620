"""`flwr-split check`."""

import argparse

from flwr_split.cli.run import add_settings, overrides

ABOUT = "Show how a site's files are understood, and what the site would say about them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "data",
        nargs="+",
        metavar="DATA",
        help="a table, a folder or a .npz file; several are compared as sites",
    )
    add_settings(parser, "target=diagnosis ignore=notes")
    parser.add_argument(
        "--json", action="store_true", help="print only what the site would send to the server"
    )


def execute(arguments: argparse.Namespace) -> int:
    """Read every cell or file, and return the exit status."""
    from flwr_split.app.config import RunConfig
    from flwr_split.app.task import Task
    from flwr_split.data import agree, doubts, read
    from flwr_split.report.overview import overview

    config = RunConfig.parse(overrides(arguments.run_config))
    sites, tasks = [], {}
    for source in arguments.data:
        sites.append(records := read(source, **config.reading, one_of_several=True))
        tasks[source] = task = Task.of(records, config, own_data=True)
        lines = overview(records, task)
        print(task.model_dump_json(indent=2) if arguments.json else "\n".join([*lines, ""]))
    agreed = agree(tasks) if len(tasks) > 1 else task
    agreed.class_weights()
    if len(tasks) > 1:
        for records in sites:
            records.encode(agreed)
        if not arguments.json:
            print(f"Together: {agreed.samples:,} training samples with {agreed}")
            for doubt in doubts(tasks):
                print(doubt)
    return 0
