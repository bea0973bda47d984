"""What the tests of `stackwise.data` share."""

import itertools

import numpy as np

from stackwise.data.readers.rows import Row

CSV = 'text,label\n"Fine, really.",pos\n"So ""dull""\nü",neg\nGood,pos\n'


def take(stream, n):
    return list(itertools.islice(stream, n))


def only(stage, example):
    """Returns the one result of a stage for one example."""
    (result,) = stage(iter([example]))
    return result


def letters(n):
    """Returns `n` sources, which repeat "a", "b" and so on."""
    return [lambda letter=letter: itertools.repeat(letter) for letter in "abcd"[:n]]


def written(folder, name, content):
    """Writes bytes, or a text as UTF-8 with its line ends unchanged, and returns the path."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def all_eval_rows(inputs):
    """Returns the evaluation batches as one."""
    return [np.concatenate(parts) for parts in zip(*inputs.eval_stream(1), strict=True)]


def fitted_and_encoded(field, cells):
    """Takes a field through its steps for one column of cells, and returns the batch."""
    values = [field.parse(Row(f"row {i}", {field.columns[0]: x})) for i, x in enumerate(cells)]
    field.load(field.fit(values))
    field.check(values)
    return field.encode(values)
