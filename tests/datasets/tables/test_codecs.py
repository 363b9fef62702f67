import io
import pickle
import struct
import sys
import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from feedline.datasets import ParquetDataset, TableDataset
from tests.datasets.tables.files import flat, load, plain, public


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def decode(values, codec, **options):
    return load(TableDataset(pa.table({"c": values}), codecs={"c": codec}, **options))[0]


def png_of_16_bits(pixels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )


def test_each_codec_gives_back_what_was_saved():
    deep = np.random.default_rng(0).integers(0, 1 << 16, (4, 5, 3), np.uint16)
    rgb = deep.astype(np.uint8)
    for codec, data, expected in [
        ("ndarray", saved(np.save, np.asfortranarray(deep)), deep),
        ("compressed_ndarray", saved(np.savez_compressed, arr=deep), deep),
        ("image", saved(Image.fromarray(rgb).save, "png"), rgb),
        ("image", saved(Image.fromarray(deep[..., 0]).save, "png"), deep[..., 0]),
        ("image", png_of_16_bits(deep), deep),
        (lambda data: np.frombuffer(data, np.uint8), b"\1\2", np.uint8([1, 2])),
    ]:
        np.testing.assert_array_equal(decode([data] * 2, codec)["c"], [expected] * 2, strict=True)


def test_arrays_of_different_shapes_stay_apart_or_are_padded():
    values = [saved(np.save, np.ones(size, np.int8)) for size in (1, 2)]
    assert plain(decode(values, "ndarray")) == {"c": [[1], [1, 1]]}
    assert plain(decode([*values, None], "ndarray")) == {"c": [[1], [1, 1], None]}
    assert plain(decode([*values, None], "ndarray", lists="pad", mask_nulls=True)) == {
        "c": [[1, 0], [1, 1], [0, 0]],
        "c_lengths": [1, 2, 0],
        "c_mask": [True, True, False],
    }


def test_hugging_face_images_are_read_and_decoded_upright(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8)
    (exif := Image.Exif())[0x0112] = 6  # A viewer turns it clockwise.
    files = [
        saved(Image.fromarray(pixels).save, "png"),
        saved(Image.fromarray(np.rot90(pixels)).save, "png", exif=exif),
    ]
    images = [{"bytes": files[0], "path": None}, {"bytes": files[1], "path": "b.png"}]
    pq.write_table(pa.table({"image": images}), path := tmp_path / "t.parquet")
    assert list(ParquetDataset(path)) == [{"image": {"bytes": files, "path": [None, "b.png"]}}]
    (batch,) = ParquetDataset(path, codecs={"image": "image"})
    np.testing.assert_array_equal(batch["image"], [pixels] * 2, strict=True)
    for row in ParquetDataset(path, codecs={"image": "image"}, batch_format="row"):
        np.testing.assert_array_equal(row["image"], pixels)
    (batch,) = ParquetDataset(path, ["image.bytes"], codecs={"image.bytes": len})
    assert plain(batch) == {"image.bytes": list(map(len, files))}
    with pytest.raises(ValueError, match="only if columns= names it"):
        ParquetDataset(path, codecs={"image.bytes": "image"})


@pytest.mark.parametrize("kind", ["avif", "jp2", "tiff", "webp"])
def test_hugging_face_images_come_in_the_formats_that_image_folder_reads(kind):
    if (name := Image.registered_extensions().get(f".{kind}")) is None:
        pytest.skip(f"this Pillow has no {kind}")
    data = saved(Image.new("RGB", (3, 2), "white").save, name)
    images = pa.array([{"bytes": data, "path": f"a.{kind}"}])
    assert plain(decode(images, "image")) == {"c": np.full((1, 2, 3, 3), 255).tolist()}


def test_a_hugging_face_tiff_is_turned_upright_only_once():
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    (exif := Image.Exif())[0x0112] = 3  # It is upside down.
    data = saved(Image.fromarray(np.rot90(pixels, 2)).save, "tiff", exif=exif)
    images = pa.array([{"bytes": data, "path": "a.tif"}])
    assert plain(decode(images, "image")) == {"c": [pixels.tolist()]}


def test_a_hugging_face_file_without_its_bytes_is_not_taken_for_a_null():
    values = [{"bytes": b"ab", "path": None}, {"bytes": None, "path": None}, None]
    masked = {"c": [2, 0, 0], "c_mask": [True, False, False]}
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    assert plain(decode(pa.array(values, kind), len, mask_nulls=True)) == masked
    with pytest.raises(ValueError, match="'c' has nulls"):
        decode(pa.array(values, kind), len)
    with pytest.raises(ValueError, match=r"only the path 'a\.png'.*column 'c'"):
        decode(pa.array([{"bytes": None, "path": "a.png"}], kind), "image", mask_nulls=True)


def test_an_array_of_objects_is_not_unpickled():
    with pytest.raises(ValueError, match=r"allow_pickle.*column 'c'"):
        decode([saved(np.save, np.array([{}]))], "ndarray")


@pytest.mark.filterwarnings("ignore:.*[Ss]kipp")
def test_a_damaged_value_is_named_or_skipped():
    values = [b"junk" if row == 13 else saved(np.save, np.int8(row)) for row in range(20)]
    dataset = TableDataset(pa.table({"id": values}), codecs={"id": "ndarray"})
    with pytest.raises(ValueError, match=r"column 'id'.*row 13 of"):
        load(dataset, 8, shuffle=True)
    assert flat(load(dataset, 8, on_error="skip", num_workers=1)) == [*range(13), *range(14, 20)]


@pytest.mark.parametrize("version", ["0.5.1", "0.7.6"])
def test_petastorm_datasets_are_decoded_without_petastorm(version):
    folder = public(f"petastorm/{version}")
    stored = {row["id"]: row for row in pq.read_table(folder).to_pylist()}
    (batch,) = load(ParquetDataset(folder, mask_nulls=True), shuffle=True)
    assert sorted(batch["id"]) == list(range(100))
    assert batch["id2"].dtype == np.int32
    assert batch["python_primitive_uint8"].dtype == np.uint8
    assert batch["matrix_nullable"].shape == batch["image_png"].shape == (100, 32, 16, 3)
    assert batch["matrix_nullable"].dtype == np.uint16
    assert isinstance(batch["decimal"][0], Decimal)
    for at, row in enumerate(map(stored.get, batch["id"])):
        assert batch["partition_key"][at] == row["partition_key"]
        assert batch["matrix_nullable_mask"][at] == (row["matrix_nullable"] is not None)
        np.testing.assert_equal(
            batch["image_png"][at], np.array(Image.open(io.BytesIO(row["image_png"])))
        )
        for name in ("matrix", "matrix_string", "sensor_name"):
            np.testing.assert_equal(batch[name][at], np.load(io.BytesIO(row[name])))
    assert not {"petastorm", "pyspark"} & sys.modules.keys()

    one_part = ParquetDataset(
        folder / "partition_key=p_0", batch_format="row", codecs={"matrix": None}
    )
    row = next(iter(one_part))
    assert row["image_png"].shape == (32, 16, 3)
    assert row["matrix"] == stored[row["id"]]["matrix"]


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def with_schema(folder, pickled):
    table = pa.table({"a": [saved(np.savez_compressed, arr=np.int8([1, 2]))]})
    pq.write_table(table, folder / "part.parquet")
    schema = table.schema.with_metadata({b"dataset-toolkit.unischema.v1": pickled})
    pq.write_metadata(schema, folder / "_common_metadata")
    return folder


@pytest.mark.parametrize("protocol", range(6))
def test_a_schema_that_names_anything_else_is_refused_and_not_run(tmp_path, protocol):
    with pytest.raises(ValueError, match=r"_common_metadata: it names \w+.open"):
        ParquetDataset(with_schema(tmp_path, pickle.dumps(Touch(tmp_path / "ran"), protocol)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("pickled", [b"", b"junk", b"(((", b"N.", b"NNR."])
def test_a_damaged_schema_is_named(tmp_path, pickled):
    with pytest.raises(ValueError, match="Petastorm schema in"):
        ParquetDataset(with_schema(tmp_path, pickled))


@pytest.mark.parametrize("protocol", range(6))
def test_a_schema_reads_in_every_pickle_protocol(tmp_path, monkeypatch, protocol):
    from collections import OrderedDict, namedtuple
    from types import SimpleNamespace

    field = namedtuple(
        "UnischemaField", "name dtype shape codec nullable", module="petastorm.unischema"
    )
    schema = type("Unischema", (), {"__module__": "petastorm.unischema"})
    codec = type("CompressedNdarrayCodec", (), {"__module__": "petastorm.codecs"})
    classes = SimpleNamespace(**{kind.__name__: kind for kind in (field, schema, codec)})
    (value := schema())._fields = OrderedDict(a=field("a", np.int8, (None,), codec(), False))
    with monkeypatch.context() as patch:
        for module in ("petastorm", "petastorm.unischema", "petastorm.codecs"):
            patch.setitem(sys.modules, module, classes)
        pickled = pickle.dumps(value, protocol)
    assert plain(load(ParquetDataset(with_schema(tmp_path, pickled)))) == [{"a": [[1, 2]]}]
