"""Reads what a finished run leaves behind, as plain values, without importing `engine`."""

import json

import torch


def read_weights(path):
    return torch.load(path, weights_only=True)["model"]


def read_results(folder):
    return json.loads((folder / "results.json").read_text())


def read_launches(folder):
    """Returns the iteration at which each launch began."""
    lines = (folder / "launches.json").read_text().splitlines()
    return [json.loads(line)["iteration"] for line in lines]


def read_curves(folder, names):
    """Returns `{name: {iteration: value}}` from metrics.json."""
    records = [json.loads(line) for line in (folder / "metrics.json").read_text().splitlines()]
    return {name: {r["iteration"]: r[name] for r in records if name in r} for name in names}


def read_outcome(folder):
    """Returns the outcome of a run of project.yaml."""
    weights = {name: read_weights(folder / f"model_{name}.pth") for name in ("final", "best")}
    return {
        "weights": {
            name: {key: tensor.tolist() for key, tensor in state.items()}
            for name, state in weights.items()
        },
        "results": read_results(folder),
        "checkpoints": sorted(path.name for path in folder.glob("model_*")),
        "curves": read_curves(folder, ["lr", "fit/error", "total_loss"]),
    }
