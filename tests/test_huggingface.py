"""Real `transformers` and `peft` models, against their own loss on the whole batch."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from engine import SimpleTrainer, comm, fit
from engine.evaluation import DatasetEvaluator, inference_on_dataset
from engine.parallel import build_strategy, full_state_dict
from engine.utils import InputError
from tests.parallel.training import Checks, config, under
from tests.token_rows import collate, rows

SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = SMALL | {
    "intermediate_size": 24,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
}
BART = {"vocab_size": 32, "d_model": 16, "dropout": 0, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
GPT2 = SMALL | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1}
T5 = {"vocab_size": 32, "d_model": 16, "d_ff": 8, "num_layers": 1, "dropout_rate": 0}
MODELS = {
    "LlamaForCausalLM": SMALL | {"intermediate_size": 24, "tie_word_embeddings": True},
    "GPT2LMHeadModel": GPT2 | {"eos_token_id": 1},
    "BertForMaskedLM": BERT,
    "BertForTokenClassification": BERT | {"num_labels": 32},
    "BertForSequenceClassification": BERT | {"num_labels": 32},
    "BartForConditionalGeneration": BART,
    "BartForCausalLM": BART,
    "T5ForConditionalGeneration": T5 | {"decoder_start_token_id": 0},
}
checks = Checks(3)


def small(name="LlamaForCausalLM", lora=False):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name])).eval()
    if lora:
        import peft

        settings = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
    return model


def whole_batch_update(model, batch):
    model = copy.deepcopy(model).train()
    model(**batch).loss.backward()
    return {name: -p.grad for name, p in model.named_parameters() if p.grad is not None}


def update_error(before, after, wanted):
    errors = torch.cat([(after[k] - before[k] - update).flatten() for k, update in wanted.items()])
    return errors.norm() / torch.cat([update.flatten() for update in wanted.values()]).norm()


@checks.each("ddp", "fsdp+lora", "zero+lora", "fsdp+recomputed", slow=["zero", "fsdp"])
def llama_makes_the_whole_batchs_update(folder, case):
    strategy, _, variant = case.partition("+")
    model = small(lora=variant == "lora")
    before, wanted = copy.deepcopy(model.state_dict()), whole_batch_update(model, collate(rows()))
    loader = DataLoader(rows(), 2, collate_fn=collate)
    options = under(strategy) | {"SOLVER.ACCUMULATE_STEPS": 2, "MODEL.DEVICE": "cpu"}
    options["MODEL.ACTIVATION_CHECKPOINTING"] = variant == "recomputed"
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    val = DataLoader(rows(7), 2, collate_fn=collate)
    results = fit(
        model, loader, optimizer, iterations=1, val=val, output_dir=folder, options=options
    )

    error = update_error(before, model.state_dict(), wanted)
    print(f"{case}: the update is off by {error:.1e}")
    assert error < 1e-4
    assert results["val"]["loss"] == pytest.approx(model(**collate(rows(7))).loss.item())
    if comm.is_main_process() and variant != "lora":
        model.save_pretrained(folder / "saved")
        assert json.loads((folder / "saved/config.json").read_text())["architectures"] == [
            "LlamaForCausalLM"
        ]
        reloaded = type(model).from_pretrained(folder / "saved")
        torch.testing.assert_close(reloaded.state_dict(), model.state_dict())


@checks
def a_sharded_model_is_saved_from_its_full_state_dict(folder):
    model = build_strategy(config(under("fsdp") | {"MODEL.DEVICE": "cpu"})).prepare(small())
    state = full_state_dict(model)
    assert bool(state) == comm.is_main_process()
    if state:
        assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
        model.save_pretrained(folder, state_dict=state)
        reloaded = type(small()).from_pretrained(folder)
        torch.testing.assert_close(reloaded.state_dict(), small().state_dict())


test_on_three_ranks = checks.as_test()


@pytest.mark.parametrize("name", MODELS)
def test_the_labels_that_count_are_those_of_the_models_loss(name):
    def batch_of(rows):
        batch = collate(rows)
        return {**batch, "labels": batch["labels"][:, 0]} if "Sequence" in name else batch

    model = small(name)
    before, wanted = copy.deepcopy(model.state_dict()), whole_batch_update(model, batch_of(rows()))
    parts = [batch_of(rows()[start:stop]) for start, stop in [(0, 2), (2, 3), (3, 12)]]
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    SimpleTrainer(model, parts, optimizer, accumulate_steps=3).train(0, 1)
    assert update_error(before, model.state_dict(), wanted) < 1e-4
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig", "loss_fn"])
def test_they_also_count_after_virtual_tokens_and_for_a_loss_fn(kind):
    import peft

    model, options = small(), {"loss_fn": shifted_loss}
    if kind != "loss_fn":
        settings = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model, options = peft.get_peft_model(model, settings), {}
    before, wanted = copy.deepcopy(model.state_dict()), whole_batch_update(model, collate(rows()))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    parts = [collate(rows()[:2]), collate(rows()[2:])]
    SimpleTrainer(model, parts, optimizer, accumulate_steps=2, **options).train(0, 1)
    assert update_error(before, model.state_dict(), wanted) < 1e-4


def shifted_loss(output, labels):
    return nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:])


def train(model, batch, **options):
    trainer = SimpleTrainer(model, [batch], torch.optim.SGD(model.parameters(), 0.0), **options)
    trainer.train(0, 1)
    return trainer.storage.history("total_loss").latest()


def test_other_ways_to_get_the_loss_give_the_same():
    class TakesTheBatch(type(small())):
        def forward(self, batch):
            return super().forward(**batch).loss

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = small()

        def forward(self, batch):
            return self.model(**batch)

    batch, subclassed = collate(rows()), small()
    subclassed.__class__ = TakesTheBatch
    losses = [
        train(subclassed, batch),
        train(Wrapper(), batch),
        train(small(), batch, loss_fn=shifted_loss),
        train(small(), {**batch, "return_dict": False}),
    ]
    assert losses == pytest.approx([small()(**batch).loss.item()] * 4)


def test_a_batch_without_labels_is_refused():
    with pytest.raises(InputError, match=r"keys input_ids\. Add `labels`"):
        train(small(), {"input_ids": collate(rows())["input_ids"]})


def test_an_evaluator_gets_the_models_output():
    class Losses(DatasetEvaluator):
        def process(self, inputs, outputs):
            self.loss = outputs.loss

        def evaluate(self):
            return {"loss": self.loss}

    batch = collate(rows())
    assert inference_on_dataset(small(), [batch], Losses()) == {"loss": small()(**batch).loss}


def test_a_data_set_of_lists_is_batched_as_tensors(tmp_path):
    import datasets

    model, tokens = small(), torch.arange(3, 21).view(6, 3)
    data = datasets.Dataset.from_dict({"input_ids": tokens.tolist(), "labels": tokens.tolist()})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    results = fit(model, data, optimizer, epochs=1, batch_size=4, val=data, output_dir=tmp_path)
    assert results["val"]["loss"] == pytest.approx(model(tokens, labels=tokens).loss.item())


def test_metrics_get_the_output_or_the_logits(tmp_path):
    import torchmetrics

    model, batch = small("BertForSequenceClassification"), collate(rows())
    batch["labels"] = model(batch["input_ids"], batch["attention_mask"]).logits.argmax(1)
    batch["labels"][:3] = (batch["labels"][:3] + 1) % 32
    metrics = {
        "own": lambda output, labels: (output.logits.argmax(1) == labels).float().mean(),
        "library": torchmetrics.Accuracy("multiclass", num_classes=32),
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    results = fit(
        model, [batch], optimizer, iterations=1, val=[batch], metrics=metrics, output_dir=tmp_path
    )
    assert results["val"]["own"] == results["val"]["library"] == 0.75
