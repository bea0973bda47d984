"""Small data for each shipped config that reads rows, and the arguments that train on it."""

import csv
from pathlib import Path

import numpy as np

WORDS = ["apple", "river", "engine", "violin"]
SMALL_TRANSFORMER = {"d_model": 32, "d_ff": 32, "n_encoder_layers": 1, "n_decoder_layers": 1}


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def houses(n, seed=0):
    """The price is 1000 for each unit of area, and 50,000 more in the city."""
    rng = np.random.default_rng(seed)
    pairs = zip(rng.integers(40, 200, n).tolist(), rng.choice(["city", "country"], n), strict=True)
    return [
        {"area": area, "place": str(place), "price": 1000 * area + 50_000 * (place == "city")}
        for area, place in pairs
    ]


def questions(n, seed=0):
    """Each has the word that is its label."""
    rng = np.random.default_rng(seed)
    fillers = ["how", "is", "my", "the", "new", "old", "why", "not"]
    return [
        {"text": " ".join([*rng.choice(fillers, 3), WORDS[i % 4]]), "label": WORDS[i % 4]}
        for i in range(n)
    ]


def write_images(folder, n):
    """The classes are red and blue, and the images have several sizes and formats."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for i in range(n):
        pixels = rng.integers(0, 80, (8 + i % 3, 9, 3), np.uint8)
        pixels[..., 2 * (i % 2)] += 150
        path = Path(folder, ["red", "blue"][i % 2], f"{i}.{'jpg' if i % 5 else 'png'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def arguments(config, folder):
    """Writes the data in a folder, and returns the arguments of `stackwise train`."""
    data, more = folder / "data.csv", []
    if config == "table":
        write_csv(data, houses(200))
        more = ["--label-column=price", "--gin=TableModel.n_members=2"]
    elif config == "image_classifier":
        write_images(data := folder / "images", 60)
        more = ["--gin=image_inputs.batch_size=16", "--gin=ImageFeatures.stages=[[8]]"]
    elif config == "seq2seq":
        rows = [
            {"source": row["text"][-9:], "target": row["label"].upper()} for row in questions(200)
        ]
        write_csv(data, rows)
        more = [f"--gin=Transformer.{name}={x}" for name, x in SMALL_TRANSFORMER.items()]
        more.append("--gin=warmup_cosine.max_value=0.01")
    else:
        write_csv(data, questions(200))
    if config == "text_classifier":
        more = ["--gin=VOCAB_SIZE=300", "--gin=text_classification_inputs.length=8"]
    return ["train", config, f"--data={data}", *more]
