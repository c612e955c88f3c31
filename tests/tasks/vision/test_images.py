import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, TiffImagePlugin

from engine.config import get_cfg
from engine.tasks.classification.transforms import CenterCrop, RandomCrop
from engine.tasks.detection import write_predictions
from engine.tasks.detection.mapper import DetectionMapper
from engine.tasks.vision import images
from engine.tasks.vision.images import as_image, image_size, read_image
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


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("extension", ["png", "tiff"])
def test_the_size_is_found_without_decoding(tmp_path, monkeypatch, extension, orientation):
    path, exif = str(tmp_path / f"large.{extension}"), Image.Exif()
    exif[0x0112] = orientation
    Image.new("L", (800, 600)).save(path, exif=exif if orientation > 1 else b"", compress_level=0)
    expected = read_image(path).size
    for reader in (ImageFile.ImageFile, TiffImagePlugin.TiffImageFile):
        monkeypatch.setattr(reader, "load", lambda _: pytest.fail("decoded"))
    assert image_size(path) == expected == ((800, 600) if orientation == 1 else (600, 800))


def test_a_rotation_after_the_pixels_of_a_png_is_found(tmp_path):
    path, exif = tmp_path / "late.png", Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (800, 600)).save(path, compress_level=0)
    content, chunk = path.read_bytes(), b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    framed = struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk))
    path.write_bytes(content[:-12] + framed + content[-12:])
    assert image_size(str(path)) == read_image(str(path)).size == (600, 800)


# Pixel types

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
BYTES = np.arange(256).reshape(16, 16)


def ramp(white, dtype, black=0):
    values = black + RAMP * (white - black)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def tiff(pixels, bits=None, photometric=1):
    """A 16x16 file of types that Pillow reads but cannot write."""
    order = ">" if pixels.dtype.byteorder == ">" else "<"
    data = pixels.tobytes()
    if bits:
        data = int("".join(f"{value:0{bits}b}" for value in pixels.flat), 2).to_bytes(
            32 * bits, "big"
        )
    tags = {256: 16, 257: 16, 258: bits or 8 * pixels.itemsize, 262: photometric, 273: 8}
    tags |= {279: len(data), 339: "uif".index(pixels.dtype.kind) + 1}
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, v) for tag, v in tags.items())
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def pgm(maxval, white=None):
    return b"P5 16 16 %d\n" % maxval + ramp(white or maxval, ">u2").tobytes()


def png(white, channels=1):
    rows = b"".join(b"\0" + row.tobytes() for row in ramp(white, ">u2").repeat(channels, axis=1))
    header = struct.pack(">IIBBxxx", 16, 16, 16, 0 if channels == 1 else 2)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def saved(tmp_path, content):
    (tmp_path / "ramp").write_bytes(content)
    return str(tmp_path / "ramp")


SCALED = {
    "float to 1": tiff(ramp(1, "<f4")),
    "big-endian float to 255": tiff(ramp(255, ">f4")),
    "float to 65535": tiff(ramp(65535, "<f4")),
    "int8": tiff(ramp(127, "i1")),
    "int16": tiff(ramp(32767, "<i2")),
    "uint16": tiff(ramp(65535, "<u2")),
    "big-endian uint16": tiff(ramp(65535, ">u2")),
    "white is zero": tiff(ramp(0, "<u2", black=65535), photometric=0),
    "12 bits": tiff(ramp(4095, "<u2"), bits=12),
    "int32 to 255": tiff(ramp(255, "<i4")),
    "int32 to 65535": tiff(ramp(65535, ">i4")),
    "int32": tiff(ramp(2**31 - 1, "<i4")),
    "uint32": tiff(ramp(2**32 - 1, "<u4")),
    "10-bit PGM": pgm(1023),
    "16-bit PGM": pgm(65535),
    "16-bit PNG": png(65535),
    "16-bit colour": png(65535, channels=3),
}
NEEDS_RANGE = {
    "12 bits in a PNG": (png(4095), (0, 4095)),
    "10 bits in a PGM": (pgm(65535, white=1023), (0, 1023)),
    "8 bits in 16": (tiff(ramp(255, "<u2")), (0, 255)),
    "CT": (tiff(ramp(3071, "<i2", black=-1024)), (-1024, 3071)),
    "normalized": (tiff(ramp(1, "<f4", black=-1)), (-1, 1)),
    "metres": (tiff(ramp(5, "<f4")), (0, 5)),
    "tiny": (tiff(ramp(1e-5, "<f4")), (0, 1e-5)),
    "20 bits": (tiff(ramp(2**20, "<i4")), (0, 2**20)),
}


@pytest.mark.parametrize("kind", SCALED)
def test_a_ramp_of_any_type_is_read_as_one(tmp_path, kind):
    path = saved(tmp_path, SCALED[kind])
    with Image.open(path) as opened:
        for image in (read_image(path, "L"), as_image(opened, "L")):
            assert abs(np.asarray(image) - BYTES).max() <= 1


@pytest.mark.parametrize("kind", NEEDS_RANGE)
def test_an_unusual_scale_is_refused_until_its_range_is_given(tmp_path, kind):
    content, pixel_range = NEEDS_RANGE[kind]
    path = saved(tmp_path, content)
    with pytest.raises(InputError, match=r"ramp has .* pixels from .* Set INPUT.PIXEL_RANGE"):
        read_image(path)
    assert abs(np.asarray(read_image(path, "L", pixel_range=pixel_range)) - BYTES).max() <= 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dark", [1, 3])
def test_a_dark_frame_is_told_from_12_bits_by_its_folder(tmp_path, monkeypatch, channels, dark):
    monkeypatch.setattr(images.logger, "warning", (warnings := []).append)
    for index in range(4):
        (tmp_path / f"{index}.png").write_bytes(png(900 if index < dark else 65535, channels))
    path = str(tmp_path / "0.png")
    if dark == 1:
        assert (np.asarray(read_image(path, "L")) == ramp(900, int) >> 8).all()
        assert len(warnings) == 1
    else:
        with pytest.raises(InputError, match="PIXEL_RANGE"):
            read_image(path)


def test_prediction_says_where_to_set_the_range(tmp_path):
    (tmp_path / "a.png").write_bytes(png(4095))
    with pytest.raises(InputError, match=r"PIXEL_RANGE from the run's config.yaml"):
        write_predictions(SimpleNamespace(cfg=get_cfg()), [str(tmp_path)], str(tmp_path))


def test_brightness_does_not_depend_on_contrast_and_16_bits_keep_their_upper_byte(tmp_path):
    noise = np.random.default_rng(0).integers(9000, 20000, (16, 16)).astype("<u2")
    for content, pixel_range, expected in [
        (tiff(noise), (), noise >> 8),
        (png(300), (0, 65535), ramp(300, int) >> 8),
        (pgm(4095, white=16), (), ramp(16, int) // 16),
        (tiff(ramp(0.2, "<f4")), (), (BYTES / 5).round()),
        (tiff(ramp(1.03, "<f4", -0.03)), (), (ramp(1.03, "f4", -0.03).clip(0, 1) * 255).round()),
        (tiff(ramp(0, "<u2")), (), 0),
    ]:
        image = read_image(saved(tmp_path, content), "L", pixel_range=pixel_range)
        assert (np.asarray(image) == expected).all()


@pytest.mark.parametrize(
    ("content", "pixel_range", "cause"),
    [
        (tiff(np.full((16, 16), np.nan, "<f4")), (0, 1), "ramp has NaN"),
        (png(4095, channels=3), (), "ramp has several channels of 16 bits"),
        (png(4095, channels=3), (0, 4095), "ramp has several channels of 16 bits"),
        (png(4095), (4095,), r"INPUT.PIXEL_RANGE is \[4095\]"),
    ],
    ids=["NaN", "12-bit colour", "12-bit colour with a range", "half a range"],
)
def test_what_cannot_be_scaled_is_refused(tmp_path, content, pixel_range, cause):
    with pytest.raises(InputError, match=cause):
        read_image(saved(tmp_path, content), pixel_range=pixel_range)


@pytest.mark.parametrize("target", ["RGB", "L"])
@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow(mode, target):
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (8, 6), bytes([102]) * 96)
    else:
        image = (GREY.convert("LA") if mode == "La" else GREY).convert(mode)
    assert np.asarray(as_image(image, target)).mean() == pytest.approx(
        102, abs=15 * (mode == "1") + 1
    )


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        (torch.uint8, 255),
        (torch.int64, 255),
        (torch.uint16, 65535),
        (torch.int32, 65535),
        (torch.bfloat16, 1),
        (torch.float16, 255),
        (torch.float32, 1),
        (torch.float64, 1),
    ],
)
def test_a_tensor_of_any_type(dtype, white):
    tensor = torch.from_numpy(BYTES * white / 255).to(dtype).expand(3, 16, 16)
    tensor.requires_grad_(dtype.is_floating_point)
    assert abs(np.asarray(as_image(tensor, "L")) - BYTES).max() <= 1


def test_masks_are_black_and_white_and_normalized_tensors_are_refused():
    assert np.asarray(as_image(torch.tensor([[[False, True]]]), "L")).tolist() == [[0, 255]]
    for value in (-2.0, -2, torch.nan, 1j):
        with pytest.raises(InputError, match="tensor"):
            as_image(torch.full((3, 2, 2), value))


def test_the_loaders_of_both_tasks_use_the_range(tmp_path):
    path, cfg = saved(tmp_path, png(4095)), get_cfg()
    cfg.merge_from_list(["INPUT.PIXEL_RANGE", "[0, 4095]", "INPUT.MIN_CROP_AREA", 1])
    mappers = [DetectionMapper.from_config(cfg, training, False) for training in (True, False)]
    tensors = [mapper({"file_name": path})["image"] for mapper in mappers]
    for tensor in (*tensors, CenterCrop(cfg)(path), RandomCrop(cfg)(path)):
        assert tensor.float().mean() == pytest.approx(127.5, abs=1)


def test_a_transparent_value_of_16_bits_is_white_and_a_white_drawing_is_refused(tmp_path):
    path = str(tmp_path / "a.png")
    Image.fromarray(np.array([[256, 257, 32768]], np.uint16)).save(path, transparency=256)
    assert np.asarray(read_image(path, "L")).tolist() == [[255, 1, 128]]
    Image.fromarray(np.array([[[255, 255], [0, 0]]], np.uint8)).save(path)
    with pytest.raises(InputError, match=r"a.png shows is white or transparent"):
        read_image(path)


@pytest.mark.parametrize("extension", ["tif", "gif", "png"])
def test_the_first_frame_is_read_with_one_warning(tmp_path, monkeypatch, extension):
    path, warnings = str(tmp_path / f"stack.{extension}"), []
    monkeypatch.setattr(images.logger, "warning", warnings.append)
    GREY.save(path, save_all=True, append_images=[Image.new("RGB", GREY.size)])
    assert read_image(path).getpixel((0, 0)) == read_image(path).getpixel((0, 0)) == (102,) * 3
    assert len(warnings) == 1 and str(tmp_path) in warnings[0]
