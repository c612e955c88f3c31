import argparse
import fractions
import gzip
import io
import pathlib
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import yacs.config
from torch import nn

from engine.checkpoint.weight_files import read_weights
from engine.config import get_cfg
from engine.utils import InputError

MODEL = nn.Sequential(nn.Linear(30, 40), nn.BatchNorm1d(40))
STATE = MODEL.state_dict()
ARRAYS = {key: value.numpy() for key, value in STATE.items()}


def saved(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def recompressed(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return zipped({name: archive.read(name) for name in archive.namelist()})


def npz():
    buffer = io.BytesIO()
    np.savez(buffer, **ARRAYS)
    return buffer.getvalue()


FORMATS = {
    "bare": saved(STATE),
    **{
        entry: saved({entry: STATE, "epoch": 3, "best": torch.tensor(0.5)})
        for entry in ("model", "state_dict", "model_state_dict", "net")
    },
    "nested twice": saved({"model": {"state_dict": STATE}}),
    "model names the architecture": saved({"model": "mlp", "state_dict": STATE}),
    "legacy torch": saved(STATE, _use_new_zipfile_serialization=False),
    "compressed again": recompressed(saved(STATE)),
    "arrays in torch": saved({"model": ARRAYS}),
    "safetensors": safetensors.torch.save(STATE),
    "npz": npz(),
    **{f"pickle {n}": pickle.dumps({"model": ARRAYS, "__author__": "x"}, n) for n in (0, 2, 4, 5)},
    "numpy 1 pickle": pickle.dumps({"model": ARRAYS}, 2).replace(b"numpy._core", b"numpy.core"),
    "big-endian": pickle.dumps({k: v.astype(v.dtype.newbyteorder(">")) for k, v in ARRAYS.items()}),
    "blobs": pickle.dumps({"blobs": {**ARRAYS, "0.weight_momentum": np.ones(2)}}, 2),
    "pickled tensors": pickle.dumps(STATE),
}


@pytest.fixture
def read(tmp_path):
    def read(data, name="weights.pth", **options):
        path = tmp_path / name
        path.unlink(missing_ok=True)  # an earlier result may still map the file
        path.write_bytes(data)
        return read_weights(path, **options)

    return read


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors", "w.pkl"])
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_loads_whatever_its_extension(read, kind, name):
    torch.testing.assert_close(
        dict(read(FORMATS[kind], name)["model"]), dict(STATE), rtol=0, atol=0
    )


def test_other_entries_are_returned(read):
    assert read(FORMATS["state_dict"]).keys() == {"model", "epoch", "best"}
    assert read(FORMATS["blobs"])["matching_heuristics"] is True
    assert "matching_heuristics" not in read(FORMATS["pickle 2"])
    assert read(saved({"model": {}, "iteration": 4})) == {"model": {}, "iteration": 4}


def test_several_networks_are_named_by_their_entries(read):
    content = read(saved({"actor": STATE, "critic": STATE, "step": 1}))
    assert list(content["model"]) == list(
        nn.ModuleDict({"actor": MODEL, "critic": MODEL}).state_dict()
    )


def test_extra_state_and_module_versions_are_kept(read):
    state = MODEL.state_dict()
    state["0._extra_state"] = {"scale": torch.ones(1)}
    weights = read(saved(state))["model"]
    assert weights.keys() == state.keys()
    assert weights._metadata == STATE._metadata


def test_python_2_pickle(read):
    data = np.array([1.5, -2.0], "<f4").tobytes()
    python_2 = (
        b"\x80\x02}U\x05blobs}U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x02\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R"
        b"(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x08" + data + b"tbss."
    )
    assert read(python_2)["model"]["w"].tolist() == [1.5, -2.0]


def test_harmless_objects_beside_the_weights_load(read):
    extras = {
        "args": argparse.Namespace(lr=0.1, data=pathlib.Path("/data")),
        "best": np.float64(0.5),
        "classes": np.array(["cat", "dog"]),
        "none": np.zeros(0),
        "cfg": get_cfg(),
        "yacs": yacs.config.CfgNode({"A": {"B": 1}}),
    }
    before = set(torch.serialization.get_safe_globals())
    content = read(saved({"model": STATE, **extras}))
    np.testing.assert_equal({key: content[key] for key in extras}, extras)
    assert set(torch.serialization.get_safe_globals()) == before


def test_path_saved_on_windows_loads(read):
    data = pickle.dumps({"model": ARRAYS, "data": pathlib.PureWindowsPath("C:/data")}, 2)
    assert str(read(data.replace(b"PureWindows", b"Windows"))["data"]) == "C:\\data"


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.mkdir, (self.path,)


@pytest.mark.parametrize("write", [saved, pickle.dumps])
def test_code_in_a_pickle_runs_only_when_trusted(read, tmp_path, write):
    data = write({"model": STATE, "extra": MakesFolder(tmp_path / "ran")})
    with pytest.raises(InputError, match=r"names .* https://host/w\.pth\?trusted=True"):
        read(data, shown_as="https://host/w.pth")
    assert not (tmp_path / "ran").exists()
    assert read(data, trusted=True)["model"].keys() == STATE.keys()
    assert (tmp_path / "ran").exists()


def test_whole_model_needs_trust(read):
    with pytest.raises(InputError, match=r"names torch\.nn.*trusted=True"):
        read(saved(MODEL))
    assert read(saved({"model": MODEL}), trusted=True)["model"].keys() == STATE.keys()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_needs_trust(read):
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), buffer)
    with pytest.raises(InputError, match=r"TorchScript.*trusted=True"):
        read(buffer.getvalue())
    assert list(read(buffer.getvalue(), trusted=True)["model"]) == ["weight", "bias"]


def test_trusted_file_whose_class_is_not_installed(read):
    data = pickle.dumps({"x": fractions.Fraction(1)}, 2).replace(b"fractions", b"their_lab")
    with pytest.raises(InputError, match=r"their_lab.*IMPORTS"):
        read(data, trusted=True)


NOT_WEIGHTS = {
    "empty": b"",
    "HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html>\r\n<html><body>404</body></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
    "begins with.*AccessDenied": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "begins with.*Entry not found": b"Entry not found",
    "begins with.*Unauthorized": b'{"error": "Unauthorized"}',
    "compressed archive": gzip.compress(FORMATS["bare"], mtime=0),
    "zip archive.*best.pth": zipped({"run/best.pth": FORMATS["bare"]}),
    "zeros": bytes(4096),
    "no format": bytes(range(255, 0, -1)),
    "holds a Tensor": saved(torch.ones(2)),
    "entries are.*epoch": saved({"epoch": 1}),
}


@pytest.mark.parametrize("description", NOT_WEIGHTS)
def test_other_files_say_what_they_are(read, description):
    with pytest.raises(InputError, match=rf"weights\.pth .*{description}"):
        read(NOT_WEIGHTS[description])


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InputError, match=r"absent\.pth: No such file"):
        read_weights(tmp_path / "absent.pth")
    (tmp_path / "model_final.pth").touch()
    with pytest.raises(InputError, match=r"is a folder.*model_final\.pth"):
        read_weights(tmp_path)


@pytest.mark.parametrize("kind", ["bare", "legacy torch", "safetensors", "npz", "pickle 2"])
def test_file_cut_anywhere_is_called_damaged(read, kind):
    data = FORMATS[kind]
    for length in [100, len(data) - 1, *random.Random(0).sample(range(32, len(data)), 20)]:
        with pytest.raises(InputError, match="cut short or damaged"):
            read(data[:length])


def test_flipped_bit_is_noticed(read):
    data = bytearray(FORMATS["bare"])
    data[data.index(ARRAYS["0.weight"].tobytes()) + 50] ^= 1
    with pytest.raises(InputError, match="checksum"):
        read(data)
    assert not torch.equal(read(data, verify=False)["model"]["0.weight"], STATE["0.weight"])


def test_file_saved_without_checksums_loads(read):
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(STATE)
    finally:
        torch.serialization.set_crc32_options(True)
    assert read(data)["model"].keys() == STATE.keys()
