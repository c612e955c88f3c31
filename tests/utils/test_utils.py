import collections
import dataclasses
import os

import pytest
import torch

from engine import comm
from engine.utils import InputError, Registry, atomic_write, import_extra, read_text, to_device
from engine.utils.shared_memory import shared_memory


def test_a_batch_reaches_the_device_whatever_its_nesting():
    @dataclasses.dataclass(frozen=True)
    class Record:
        values: list

    class Boxes:
        def to(self, device):
            return f"boxes on {device}"

    pair = collections.namedtuple("Pair", "tensor text")(torch.ones(1), "stays")
    batch = collections.UserDict(a=[(Record([torch.ones(1)]), pair)], boxes=Boxes())
    moved = to_device(batch, "meta")
    record, moved_pair = moved["a"][0]
    assert record.values[0].is_meta and moved_pair.tensor.is_meta and pair.tensor.is_cpu
    assert (moved_pair.text, moved["boxes"], type(moved)) == ("stays", "boxes on meta", type(batch))


def test_a_record_that_defines_to_moves_itself_but_its_subclass_is_moved_whole():
    @dataclasses.dataclass
    class Padded:
        values: torch.Tensor
        lengths: torch.Tensor

        def to(self, device):
            return dataclasses.replace(self, values=self.values.to(device))

    @dataclasses.dataclass
    class Labelled(Padded):
        labels: torch.Tensor

    one = torch.ones(1)
    padded, labelled = to_device([Padded(one, one), Labelled(one, one, one)], "meta")
    assert padded.values.is_meta and padded.lengths.is_cpu and labelled.labels.is_meta


def test_ranks_share_memory_under_a_python_without_memfd_create(run_ranks):
    def exchange():
        vars(os).pop("memfd_create", None)
        memory = shared_memory(2)
        memory[comm.get_rank()] = 7 + comm.get_rank()
        comm.synchronize()
        return list(memory[:])

    assert run_ranks(exchange, 2) == [[7, 8], [7, 8]]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "file") as file:
        file.write(b"new")
        file.write(1 / 0)
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_text() == "old"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "file").write_bytes("naïve\r\nb\r".encode(encoding))
    assert read_text(tmp_path / "file") == "naïve\nb\n"


def test_a_missing_extra_is_named_with_its_install_command():
    with pytest.raises(InputError, match=r"needs absent_package.*pip install '\.\[vision\]'"):
        import_extra("absent_package.part", "vision")


def test_a_user_may_replace_a_built_in_but_not_register_twice():
    registry = Registry("thing")
    registry.register(read_text)
    mine = type("read_text", (), {})
    registry.register(mine)
    assert registry.get("read_text") is mine
    with pytest.raises(InputError, match="registered twice"):
        registry.register(mine)
