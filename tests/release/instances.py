"""One instance of each public class, built with calls that work in every release."""

import json

import torch
from fvcore.common.param_scheduler import ConstantParamScheduler
from torch import nn

import engine
from engine import checkpoint, data, evaluation, events, hooks, memory, parallel, solver, testing
from engine.config import CfgNode, get_cfg
from engine.tasks import classification, detection, language
from engine.utils import InputError


def bundled_config(name, *overrides):
    cfg = get_cfg()
    cfg.merge_from_file(name)
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "OUTPUT_DIR", "", *overrides])
    return cfg


def build_instances(folder):
    """Returns `{class: instance}`. Any files go into `folder`."""
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [(torch.ones(1, 2), torch.ones(1, 1))]
    schedule = ConstantParamScheduler(1.0)
    checkpointer = checkpoint.DetectionCheckpointer(model)
    with memory.MemoryTracker(model) as tracker:
        model(batches[0][0])
    instances = [
        engine.HookBase(),
        engine.TrainerBase(),
        engine.SimpleTrainer(model, batches, optimizer),
        engine.AMPTrainer(model, batches, optimizer),
        engine.DefaultTrainer(bundled_config("quickstart/digits.yaml")),
        CfgNode(),
        checkpointer,
        checkpoint.Checkpointer(model),
        checkpoint.PeriodicCheckpointer(checkpointer, 1),
        data.CounterRandom(0, range(2)),
        data.DatasetFromList([1, 2]),
        data.InferenceSampler(2),
        data.RepeatFactorTrainingSampler(torch.ones(2), seed=0),
        data.StreamSampler(2, seed=0),
        data.TrainingSampler(2, seed=0),
        evaluation.DatasetEvaluator(),
        evaluation.DatasetEvaluators([]),
        tracker,
        tracker.peaks[torch.device("cpu")],
        parallel.Objective(model, optimizer, [model]),
        parallel.Strategy(),
        solver.GradientClipper("norm", 1.0),
        solver.LRMultiplier(optimizer, schedule, 10),
        solver.Precision(),
        solver.WarmupParamScheduler(schedule, 0.1, 0.1),
        testing.HookRun(None, {}, {}, 0, None),
        hooks.LRScheduler(optimizer, solver.LRMultiplier(optimizer, schedule, 10)),
        InputError("message"),
        *build_hooks(folder, model, batches, checkpointer),
        *build_events(folder),
        *build_tasks(folder),
    ]
    return {type(instance): instance for instance in instances}


def build_hooks(folder, model, batches, checkpointer):
    return [
        hooks.BestCheckpointer(1, checkpointer, "metric"),
        hooks.CallbackHook(),
        hooks.EarlyStopping("metric", 1, "min"),
        hooks.EMA(),
        hooks.EvalHook(1, dict),
        hooks.GradNorm(),
        hooks.IterationTimer(),
        hooks.MemoryBreakdown(),
        hooks.OutOfMemoryReport(),
        hooks.Period(1),
        hooks.PeriodicCheckpointer(checkpointer, 1),
        hooks.PeriodicWriter([]),
        hooks.PreciseBN(1, model, batches, 1),
        hooks.ReduceLROnPlateau("metric", 1, "min"),
        hooks.TimeLimit(60),
        hooks.TorchMemoryStats(),
        hooks.TorchProfiler(bool, str(folder)),
        hooks.ValidationLoss(batches, 1),
    ]


def build_events(folder):
    """The tracker writers connect on their first write, which never comes."""
    return [
        events.CommonMetricPrinter(),
        events.EventStorage(),
        events.EventWriter(),
        events.JSONWriter(str(folder / "metrics.json")),
        events.MLflowWriter(str(folder), None, tracking_uri=f"sqlite:///{folder}/mlflow.db"),
        events.TensorboardXWriter(str(folder)),
        events.WandbWriter(str(folder), None, mode="offline"),
    ]


def build_tasks(folder):
    digits = bundled_config("quickstart/digits.yaml")
    classifier = engine.DefaultTrainer.build_model(digits)
    checkpoint.DetectionCheckpointer(classifier, str(folder)).save("classifier")
    digits.MODEL.WEIGHTS = str(folder / "classifier.pth")
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "thing"}]}
    (folder / "coco.json").write_text(json.dumps(coco))
    return [
        classifier,
        classification.ClassificationEvaluator("digits_test"),
        detection.COCOEvaluator(str(folder / "coco.json")),
        detection.DefaultPredictor(digits),
        language.GPT(bundled_config("examples/gpt.yaml")),
        language.PerplexityEvaluator(),
    ]


def returned_objects():
    """Returns objects of internal classes that public calls return, each with its public members.

    Those are the members that the docs, the tools or programs written for Detectron2 use.
    """
    storage = events.EventStorage()
    storage.put_scalar("name", 1.0)
    digits = bundled_config("quickstart/digits.yaml")
    return {
        "EventStorage.history(name)": (
            storage.history("name"),
            ["avg", "global_avg", "latest", "median", "update", "values"],
        ),
        "EventStorage.losses": (storage.losses, ["add", "share"]),
        "MetadataCatalog.get(name)": (
            data.MetadataCatalog.get("digits_test"),
            ["as_dict", "get", "name", "set"],
        ),
        "build_train_loader(cfg)": (
            data.build_train_loader(digits),
            ["__iter__", "dataset", "epoch_size", "load_state_dict", "state_dict"],
        ),
        "build_test_loader(cfg, name)": (
            data.build_test_loader(digits, "digits_test"),
            ["__iter__", "__len__", "dataset"],
        ),
    }
