import pyarrow as pa
import pytest

from cnewscls.formats.atomic import replacing
from cnewscls.formats.labelled import read_labelled
from cnewscls.formats.reader import open_input
from cnewscls.formats.writer import open_writer
from cnewscls.settings.reading import ReadOptions


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture(scope="session")
def read():
    """A file's rows, as `classify` gets them."""

    def read(path, labels=(), trained_columns=(), **options):
        with open_input(
            str(path), ReadOptions(**options), labels=labels, trained_columns=trained_columns
        ) as source:
            return pa.Table.from_batches(source.batches(), source.schema).to_pylist()

    return read


@pytest.fixture(scope="session")
def pairs():
    """A file's labels and texts, as `train` gets them."""

    def pairs(path, labels=(), **options):
        with read_labelled(str(path), ReadOptions(**options), labels=labels) as source:
            return [(row["label"], row["text"]) for batch in source.batches() for row in batch.to_pylist()]

    return pairs


@pytest.fixture
def convert(tmp_path):
    def convert(path, name, **settings):
        output = str(tmp_path / name)
        with (
            open_input(str(path), ReadOptions()) as source,
            replacing(output, overwrite=True) as sink,
            open_writer(sink, output, source.schema, source=source, **settings) as writer,
        ):
            for batch in source.batches():
                writer.write(batch)
        return tmp_path / name

    return convert
