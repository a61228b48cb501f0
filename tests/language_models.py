"""Real presets on two workers. tools/test_oldest_keras runs this file; the suite does not."""

import csv
import json
import re
import sys

import keras_hub
import pytest
import stand_in
from processes import PROGRAMS, launch, run

CHECKS = [
    "distilgpt2_with_lora_trains_as_on_one_device_and_its_checkpoints_are_small",
    "a_sharded_distilgpt2_trains_generates_and_is_saved_as_a_preset",
    "every_sampler_gives_one_devices_tokens",
    "prompts_of_many_lengths_compile_twice",
    "tasks_preprocess_a_pipeline_and_resume_from_it",
]
RECIPE = ["-m", "tfpar.recipes.text"]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    _, output = run(launch("multiworker", 2, PROGRAMS / "language.py", tmp_path_factory.mktemp("hub"), *CHECKS), 580)
    print(output)
    return output


@pytest.mark.parametrize("name", CHECKS)
def test_check(output, name):
    assert output.count(f"{name} has passed") == 2, output[-9000:]


def test_on_stand_in_gpus(tmp_path):
    name = "gpus_generate_with_and_without_xla"
    _, output = run([sys.executable, PROGRAMS / "language.py", tmp_path, name], 300, env=stand_in.environment(2, True))
    assert f"{name} has passed" in output, output[-9000:]


def written(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return f"--dataset={path}"


def test_the_recipe_learns_to_classify_on_two_workers_and_its_preset_loads(tmp_path):
    things = ["film", "book", "meal", "trip", "song", "play"]
    words = {"good": ["lovely", "great", "superb", "wonderful"], "bad": ["awful", "terrible", "dreadful", "horrible"]}
    rows = [(f"A {word} {thing}, I say.", label) for label in words for word in words[label] for thing in things]
    flags = [
        written(tmp_path / "t.csv", [("Review", "Sentiment"), *rows]),
        f"--output_dir={tmp_path}",
        "--batch_size=8",
    ]
    prompts = ["A fantastic hotel.", "A miserable hotel."]
    code, output = run(launch("multiworker", 2, *RECIPE, *flags, *(f"--prompt={each}" for each in prompts)), 300)
    assert code == 0 and "Warning" not in output, output
    assert re.findall(r"(\w+) \(\d+%\): A", output) == ["good", "bad"], output
    names = json.loads((tmp_path / "class_names.json").read_text())
    model = keras_hub.models.TextClassifier.from_preset(str(tmp_path / "preset"))
    assert [names[each] for each in model.predict(prompts, verbose=0).argmax(1)] == ["good", "bad"]


def test_the_recipe_learns_to_continue_texts(tmp_path):
    rows = [("text",), *((f"{start} zebras knit purple socks.",) for start in ["Today", "Now", "Here", "Often"] * 4)]
    flags = [written(tmp_path / "t.csv", rows), f"--output_dir={tmp_path}", "--batch_size=4", "--learning_rate=0.01"]
    code, output = run([sys.executable, *RECIPE, *flags, "--epochs=4", "--prompt=Today zebras"], 300)
    assert code == 0 and "Warning" not in output and "Today zebras knit purple socks." in output, output
