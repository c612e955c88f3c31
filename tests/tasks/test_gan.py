import pytest
import torch

from engine.tasks.gan import PixelDistance
from tests.parallel.training import assert_same_bits, build, final, refusal, train, under

GAN = {"file": "examples/gan_digits.yaml", "MODEL.DEVICE": "cpu"}
SHORT = {"SOLVER.MAX_ITER": 150, "SOLVER.CHECKPOINT_PERIOD": 141, "MODEL.GAN.GENERATOR_PERIOD": 2}


def train_twice(root, settings, saved):
    untrained = build("", settings)
    before = untrained.test(untrained.cfg, untrained.model)
    after = train(root / "unbroken", settings).results
    train(root / "resumed", settings, root / "unbroken" / saved)
    return [results["gan"]["pixel_distance"] for results in (before, after)]


@pytest.mark.parametrize(
    ("settings", "saved", "share"),
    [
        (SHORT | under("zero"), "model_0000140.pth", 0.8),
        pytest.param({}, "model_0001999.pth", 0.3, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_learn_and_resume_to_the_same_bits(run_ranks, tmp_path, settings, saved, share):
    before, after = run_ranks(train_twice, 2, tmp_path, GAN | settings, saved)[0]
    print(f"pixel distance: {before:.3f} untrained, {after:.3f} trained")
    assert after < share * before
    assert_same_bits(tmp_path / "resumed", tmp_path / "unbroken")
    content = final(tmp_path / "unbroken")
    networks = {name.partition(".")[0] for name in content["model"]}
    assert networks == content["trainer"]["optimizers"].keys() == {"generator", "discriminator"}


def test_the_distance_between_two_known_gaussians():
    real = torch.randn(500, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    real -= real.mean(0)
    evaluator = PixelDistance()
    evaluator.reset()
    evaluator.process([real], 2 * real + 3)
    wanted = 4 * 3**2 + real.var(0).sum().item()
    assert evaluator.evaluate()["gan"]["pixel_distance"] == pytest.approx(wanted)


def test_images_of_another_shape_are_refused(tmp_path):
    assert "[1, 8, 8]" in refusal(train, tmp_path, GAN | {"MODEL.GAN.SHAPE": [1, 4, 4]})
