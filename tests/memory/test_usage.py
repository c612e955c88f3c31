import pytest

from engine.memory.usage import format_bytes, parse_bytes
from engine.utils import InputError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 * 2**30),
        (" 24 gib ", 24 * 2**30),
        ("24G", 24 * 2**30),
        ("24Gi", 24 * 2**30),
        ("24GB", 24 * 10**9),
        ("1.5MiB", 3 * 2**19),
        ("512B", 512),
        ("25769803776", 24 * 2**30),
    ],
)
def test_amounts_as_people_write_them(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "24", "0GiB", "-1GiB", "GiB", "24 gigs", "1,5GiB"])
def test_what_is_no_amount_is_refused(text):
    with pytest.raises(InputError, match="as in 24GiB"):
        parse_bytes(text)


def test_amounts_are_written_in_the_unit_that_they_fill():
    written = [format_bytes(size) for size in (0, 1023, 1536, 7 * 2**30)]
    assert written == ["0 B", "1023 B", "1.5 KiB", "7.0 GiB"]
