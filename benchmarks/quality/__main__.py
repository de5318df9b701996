"""The command line: train each row at each learning rate, print a table and draw the curves."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.cli import positive
from benchmarks.quality.rows import REFERENCE, ROWS
from benchmarks.quality.training import Recipe, fine_tune
from benchmarks.report import Column, Table, progress

COLUMNS = [
    Column("before", "Before", ".4f"),
    Column("after", "After", ".4f"),
    Column("share", "Of AdamW's gain at that rate", ".1%"),
    Column("share_of_best", "Of its best", ".1%"),
]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality")
    add = parser.add_argument
    add("--rows", nargs="+", choices=list(ROWS), default=list(ROWS), help="default: all")
    add("--lrs", nargs="+", type=float, help="default: three for each row")
    add("--model", default=Recipe.model, help="default: %(default)s")
    for name in ("steps", "batch", "sequence"):
        add(f"--{name}", type=positive, default=getattr(Recipe, name), help="default: %(default)s")
    add("--seed", type=int, default=Recipe.seed, help="of the data order")
    add("--out", type=Path, default=Path("runs/quality"), help="default: %(default)s")
    add("--resume", action="store_true", help="keep the runs that --out already has")
    args = parser.parse_args(argv)
    recipe = Recipe(args.model, args.steps, args.batch, args.sequence, args.seed)

    args.out.mkdir(parents=True, exist_ok=True)
    file, results = args.out / "results.json", {"recipe": asdict(recipe), "runs": []}
    if args.resume and file.exists():
        results = json.loads(file.read_text())
        if results["recipe"] != asdict(recipe):
            parser.error(f"{file} is of another recipe: {results['recipe']}")
    runs = results["runs"]
    for name in args.rows:
        for lr in args.lrs or ROWS[name].lrs:
            if not any((run["row"], run["lr"]) == (name, lr) for run in runs):
                runs.append({"row": name, "lr": lr, **fine_tune(recipe, ROWS[name], lr)})
                progress(f"{name} at {lr:g}: {runs[-1]['held_out'][-1]:.4f}")
                file.write_text(json.dumps(results))
    runs.sort(key=lambda run: -run["lr"])
    print(tabulate(recipe, runs).markdown())
    draw(runs, args.out / "curves.png")


def tabulate(recipe: Recipe, runs: list[dict]) -> Table:
    def gain(run: dict) -> float:
        return run["held_out"][0] - run["held_out"][-1]

    references = {run["lr"]: gain(run) for run in runs if run["row"] == REFERENCE}
    rows = {
        f"{run['row']}, lr {run['lr']:g}": {
            "status": "ok",
            "before": run["held_out"][0],
            "after": run["held_out"][-1],
            "share": gain(run) / references[run["lr"]] if run["lr"] in references else None,
            "share_of_best": gain(run) / max(references.values()) if references else None,
        }
        for run in runs
    }
    shape = f"{recipe.steps} steps of {recipe.batch} x {recipe.sequence} tokens"
    return Table("quality", f"Held-out loss of {recipe.model}: {shape}.", COLUMNS, rows)


def draw(runs: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    lrs = list(dict.fromkeys(run["lr"] for run in runs))
    figure = Figure(figsize=(3.4 * len(lrs) + 0.6, 3.2), layout="constrained")
    panels = figure.subplots(1, len(lrs), sharey=True, squeeze=False)[0]
    for lr, panel in zip(lrs, panels, strict=True):
        for run in (run for run in runs if run["lr"] == lr):
            style = "o-" if run["row"] == REFERENCE else ".--"
            color = f"C{list(dict.fromkeys(r['row'] for r in runs)).index(run['row'])}"
            panel.plot(run["steps"], run["held_out"], style, color=color, label=run["row"])
        panel.set(title=f"lr {lr:g}", xlabel="step")
        panel.legend(frameon=False)
    panels[0].set_ylabel("held-out loss")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
