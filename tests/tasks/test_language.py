import codecs
import math

import pytest
import torch

from engine.modeling import build_model
from engine.tasks.language.text import PADDING, load_windows
from tests.parallel.training import GPT, build, config, refusal, train

TEXT = "Grüße aus Köln, 你好.\nThe second line.\n" * 30


def on(path):
    return {"DATASETS.TRAIN": [str(path)], "DATASETS.TEST": [str(path)]}


@pytest.fixture
def book(tmp_path):
    (tmp_path / "a book.txt").write_bytes(TEXT.encode())
    return tmp_path / "a book.txt"


def targets(windows):
    found = torch.cat([target for _, target in windows])
    return bytes(found[found != PADDING].tolist())


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode("utf-16"),
    ],
    ids=["plain", "windows", "utf-16"],
)
def test_each_byte_is_a_target_once_however_the_text_was_saved(book, saved):
    book.write_bytes(saved)
    assert targets(load_windows([str(book)], [], 7, train=False)) == TEXT.encode()[1:]


def test_a_text_in_both_lists_holds_out_its_last_tenth(book):
    book.write_text("a" * 900 + "b" * 100)
    names = [str(book)]
    assert targets(load_windows(names, names, 8, train=True)) == b"a" * 896
    assert targets(load_windows(names, names, 8, train=False)) == b"b" * 99


def test_no_score_depends_on_later_bytes():
    model, tokens = build_model(config(GPT)).eval(), torch.randint(256, (1, 8))
    changed = torch.cat([tokens[:, :5], (tokens[:, 5:] + 1) % 256], dim=1)
    first, second = model([tokens]), model([changed])
    assert torch.equal(first[:, :5], second[:, :5]) and not torch.equal(first, second)


def test_a_model_that_knows_nothing_has_the_vocabulary_s_perplexity(book):
    trainer = build("", GPT | on(book))
    torch.nn.init.zeros_(trainer.model.embedding.tokens)
    scores = trainer.test(trainer.cfg, trainer.model)["language"]
    assert scores == pytest.approx({"perplexity": 256, "bits_per_token": 8})


def test_it_learns_more_than_the_bytes_frequencies(book, tmp_path):
    data = TEXT.encode()
    frequencies_alone = math.exp(
        -sum(math.log(data.count(b) / len(data)) for b in data) / len(data)
    )
    longer = {"SOLVER.MAX_ITER": 60, "SOLVER.BASE_LR": 0.03, "SOLVER.CHECKPOINT_PERIOD": 0}
    results = train(tmp_path / "run", GPT | on(book) | longer).results
    assert results["language"]["perplexity"] < frequencies_alone / 3


@pytest.mark.parametrize(
    ("content", "settings", "words"),
    [
        (b"", {}, "0 bytes of text"),
        (b"\xff\x00" * 99, {}, "not UTF-8"),
        (None, {"MODEL.ARGS.WITDH": 8}, "Did you mean WIDTH?"),
        (None, {"MODEL.ARGS.HEADS": 3}, "multiple of MODEL.ARGS.HEADS"),
        (None, {"MODEL.ARGS.DROPOUT": 1.5}, "from 0 to below 1"),
        (None, {"DATASETS.TRAIN": ["digits_train"]}, "is not text"),
        (None, {"DATASETS.TEST": ["absent.txt"]}, "no data at that path"),
    ],
)
def test_bad_input_is_refused_before_training(book, content, settings, words):
    if content is not None:
        book.write_bytes(content)
    assert words in refusal(build, "", GPT | on(book) | settings)
