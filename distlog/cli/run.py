"""`distlog run`."""

import typer

from distlog.cli.errors import fail, warn

# Every argument goes to torchrun's parser as it is, `--help` too.
UNPARSED = {
    "allow_extra_args": True,
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
    "help_option_names": [],
}


def run(context: typer.Context) -> None:
    """Run a script as torchrun does, and profile it with no change to its code."""
    from distlog.automatic import launch  # imports torch

    options = launch.parse(context.args)
    try:
        wanted = launch.run_options(options)
    except ValueError as error:
        fail(error, status=2)
    if wanted.disabled:
        launch.launch_plainly(options)
    elif not launch.launch(options, wanted.dir):
        warn(
            "nothing was recorded: no rank was seen to train or evaluate a model. "
            "A script that starts Python itself must pass on PYTHONPATH and the DISTLOG_ variables"
        )
