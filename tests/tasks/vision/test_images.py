import numpy as np
import pytest
from PIL import Image

from engine.tasks.vision.images import image_size, read_image
from engine.utils import InputError

GREY = Image.new("RGB", (8, 6), (102, 102, 102))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.PNG", GREY.convert("L")),
        ("palette.png", GREY.convert("P")),
        ("alpha.png", GREY.convert("RGBA")),
        ("grey_alpha.png", GREY.convert("LA")),
        ("cmyk.JPG", GREY.convert("CMYK")),
        ("deep.png", Image.fromarray(np.full((6, 8), 102 * 257, np.uint16))),
        ("animated.gif", GREY),
    ],
)
def test_every_kind_of_image_gives_the_same_pixels(tmp_path, name, image):
    image.save(tmp_path / name)
    pixels = np.asarray(read_image(str(tmp_path / name))).astype(int)
    assert pixels.shape == (6, 8, 3) and abs(pixels - 102).max() <= 1


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (2, 2)).save(tmp_path / "palette.png", transparency=0)
    for name in ("alpha.png", "palette.png"):
        assert np.asarray(read_image(str(tmp_path / name))).min() == 255


@pytest.mark.parametrize("kept", [0, 5, 900])
def test_unreadable_image_is_named(tmp_path, kept):
    path = tmp_path / "cut.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"Cannot read the image .*cut.jpg"):
        read_image(str(path))


def test_image_of_another_size_than_its_labels_is_named(tmp_path):
    GREY.save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a.png is 8x6 pixels, but its labels are for 16x12"):
        read_image(str(tmp_path / "a.png"), size=(16, 12))


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tiff"])
def test_exif_rotation_is_applied_once_in_every_format(tmp_path, extension):
    path, exif = str(tmp_path / f"turned.{extension}"), Image.Exif()
    exif[0x0112] = 6
    GREY.save(path, exif=exif)
    assert image_size(path) == read_image(path).size == read_image(path, size=(6, 8)).size == (6, 8)
