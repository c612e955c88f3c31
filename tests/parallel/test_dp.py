import pytest
import torch

from engine.parallel import build_strategy, unwrap_model
from engine.parallel.dp import DataParallel, join_outputs
from engine.parallel.splitting import count_samples, split_batch
from engine.utils import InputError, to_device
from tests.parallel.training import config, perceptron, random_batches, refusal, under
from tests.runs import two_gpus

IMAGES = torch.arange(10.0).view(5, 2)
BATCHES = {
    "fields": [IMAGES, torch.arange(5)],
    "samples": [{"image": image} for image in IMAGES],
    "lists_in_fields": (list(IMAGES), [{"box": image} for image in IMAGES]),
    "dict": {"image": IMAGES, "name": list("abcde"), "scale": torch.tensor(2.0)},
}


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize(("parts", "sizes"), [(2, [2, 3]), (8, [1] * 5)])
def test_the_shares_of_a_batch_join_to_that_batch(kind, parts, sizes):
    shares = split_batch(BATCHES[kind], parts)
    assert [count_samples(share) for share in shares] == sizes
    assert repr(join_outputs(shares, sizes)) == repr(BATCHES[kind])


def test_tensors_split_along_the_batch_dimension():
    shares = split_batch([IMAGES.T, torch.arange(5)], 2, batch_dim=1)
    torch.testing.assert_close(shares[1], [IMAGES.T[:, 2:], torch.arange(2, 5)])
    assert "BATCH_DIM" in refusal(split_batch, [IMAGES.T, torch.arange(5)], 2)


def test_unequal_shares_give_the_loss_of_the_whole_batch():
    model, batch = perceptron(), random_batches(5, size=7)[0]
    losses = [{"loss": model(share)} for share in split_batch(batch, 3)]
    torch.testing.assert_close(join_outputs(losses, [2, 2, 3]), {"loss": model(batch)})


def test_the_wrapper_does_not_show():
    bare = perceptron()
    model = DataParallel(bare, None)
    model.alpha = 1
    assert (bare.alpha, model.layers, unwrap_model(model)) == (1, bare.layers, bare)


@pytest.mark.gpu
def test_gpus_give_the_gradients_of_the_whole_batch():
    bare, batch = perceptron().cuda(), to_device(random_batches(5, size=7)[0], "cuda")
    wanted = torch.autograd.grad(bare(batch), list(bare.parameters()))
    devices = {"PARALLEL.DP.DEVICES": list(range(torch.cuda.device_count()))}
    build_strategy(config(under("dp") | devices)).prepare(bare)(batch).backward()
    torch.testing.assert_close([p.grad for p in bare.parameters()], list(wanted))


@pytest.mark.gpu
@two_gpus
def test_every_gpu_computes_in_the_type_that_was_asked_for():
    model = DataParallel(perceptron().cuda().eval(), [0, 1])
    with torch.autocast("cuda", torch.bfloat16):
        assert model(random_batches(5)[0]).dtype == torch.bfloat16


def test_a_packed_sequence_is_not_split():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(1)])
    with pytest.raises(InputError, match="Pad the sequences"):
        split_batch({"text": packed}, 2)
