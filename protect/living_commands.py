"""The commands for living with a model: inspect, suggest and update."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict

from protect.arguments.reading import reading_from
from protect.atomic import write_files
from protect.commands import open_model, save_model
from protect.destination import check_destination
from protect.hierarchy.files.cells import table_bytes
from protect.problems import sections_of
from protect.suggesting import list_rows

MOST_PRINTED, EXAMPLES, MOST_IN_A_GROUP = 10, 2, 2


def inspect(arguments: Namespace) -> None:
    from protect import inspecting

    options = {name: getattr(arguments, name) for name in ("against", "report", "backbone", "device", "batch_size")}
    inspection = inspecting.inspect(arguments.images, arguments.tree, reading=reading_from(arguments), **options)
    if arguments.json:
        print(json.dumps(asdict(inspection), indent=2, ensure_ascii=False))
        return
    blocks = []
    for title, advice, problems, is_harmless in sections_of(inspection):
        lines, most = [f"{title}: {len(problems):,}. {advice}"], EXAMPLES if is_harmless else MOST_PRINTED
        for images, text in problems[:most]:
            named = ", ".join(images[:MOST_IN_A_GROUP]) + ", …" * (len(images) > MOST_IN_A_GROUP)
            lines.append(f"  {named}: {text}" if images else f"  {text}")
        if len(problems) > most:
            lines.append(f"  … and {len(problems) - most:,} more, which --json lists")
        blocks.append("\n".join(lines))
    print("\n\n".join(blocks) or f"Nothing looks wrong in {inspection.images:,} images.")


def suggest(arguments: Namespace) -> None:
    out = arguments.out
    if out and out.suffix.lower() not in (".csv", ".tsv", ".xlsx"):
        raise ValueError(f"The list is a .csv, .tsv or .xlsx file, and {out} is none.")
    if out and out.exists() and not arguments.force:
        raise FileExistsError(f"{out} exists, and may hold your corrections. Choose another name, or add --force.")
    model = open_model(arguments)
    suggestions = model.suggest(arguments.images, arguments.count)
    content = table_bytes(list_rows(suggestions, model.tree), out.suffix.lower() if out else ".csv")
    if out:
        write_files({out: content})
    else:
        print(content.decode(), end="")
    print(
        f"Listed {len(suggestions):,} photos. Correct the label column, delete the rows that show none of your "
        "classes, and give the list to `protect update`.",
        file=sys.stderr,
    )


def update(arguments: Namespace) -> None:
    check_destination(arguments.out, arguments.force)
    model = open_model(Namespace(**vars(arguments) | {"tree": None, "rename": [], "drop": []}))
    changes = {"rename": dict(arguments.rename), "drop": arguments.drop, "reading": reading_from(arguments)}
    save_model(model.update(arguments.images, arguments.tree, **changes), arguments)
