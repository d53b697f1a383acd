"""The command that ships a model: export."""

from argparse import Namespace

from protect import exporting
from protect.commands import open_model


def export(arguments: Namespace) -> None:
    out, force = arguments.out, arguments.force
    exporting.check_export(out, force)
    model = open_model(arguments)
    exporting.export(model, out, accuracy=arguments.accuracy, batch_size=arguments.batch_size, overwrite=force)
    print(f"Exported the model to {out} ({out.stat().st_size / 1e6:,.1f} MB)")
