"""Fine-tunes a pretrained language model with LoRA on a CSV or Parquet file, to classify texts or to continue them.

python -m tfpar.recipes.text --dataset=reviews.csv --prompt="A fine film."
tfpar launch -n 2 -m tfpar.recipes.text --dataset=poems.csv --prompt="The sea"
"""

import contextlib
import importlib.util
import json
import math
import os
from pathlib import Path

import keras
import numpy as np
from absl import flags
from tfpar.recipes import command, locations, text_table
from tfpar.recipes.text_table import Texts

import tfpar

flags.DEFINE_string("dataset", None, "A CSV or Parquet file, with a text in each row.", required=True)
flags.DEFINE_list("text_column", [], "The column of texts, or several to join by line breaks. Default: text.")
flags.DEFINE_string("label_column", "", "The column of classes. By default it is recognised by its name.")
flags.DEFINE_enum("task", None, ["classify", "generate"], "By default classify, if there is a column of classes.")
flags.DEFINE_string("pretrained", None, "A Hugging Face name, or a keras-hub preset. Default: DistilBERT or DistilGPT2")
flags.DEFINE_multi_string("prompt", [], "A text to classify or continue after training. Repeat the flag for more.")
flags.DEFINE_string("output_dir", None, "A folder or URL for the results. Default: runs/ and the data set's name.")
flags.DEFINE_integer("epochs", 3, "Passes over the training texts.", lower_bound=1)
flags.DEFINE_integer("batch_size", 16, "The global batch, whatever the number of workers.", lower_bound=1)
flags.DEFINE_integer("lora_rank", 8, "The rank of LoRA's factors. 0 trains all weights.", lower_bound=0)
flags.DEFINE_float("learning_rate", None, "The peak rate. Default: 0.001 with LoRA, else 0.00005.", lower_bound=0)
flags.DEFINE_integer("sequence_length", None, "Texts are cut to this many tokens. Default: by the data.", lower_bound=4)
flags.DEFINE_float("validation_fraction", 0.1, "Of the rows, held out of training.", 0.001, 0.5)
flags.DEFINE_boolean("shard", False, "Shards the weights, for a model that is too large for one worker.")
flags.DEFINE_integer("seed", 0, "For new weights, the split and the order.", 0, 2**31 - 1)

FLAGS = flags.FLAGS
_DEFAULT_MODELS = {"classify": "distilbert/distilbert-base-uncased", "generate": "distilbert/distilgpt2"}
_MEASURED_TEXTS, _MOST_TOKENS = 1000, 512


def load_model(classes: int) -> keras.Model:
    """Without classes, a model that generates."""
    if not importlib.util.find_spec("keras_hub"):
        raise ValueError('This recipe needs keras-hub. In a clone of tfpar, run pip install ".[hub]".')
    import keras_hub

    name = FLAGS.pretrained or _DEFAULT_MODELS["classify" if classes else "generate"]
    preset = f"hf://{name}" if name.count("/") == 1 and not os.path.exists(name) else name
    with tfpar.sharded() if FLAGS.shard else contextlib.nullcontext():
        try:
            if classes:
                model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=classes)
            else:
                model = keras_hub.models.CausalLM.from_preset(preset)
        except (ValueError, OSError) as error:
            task = "classifies" if classes else "generates"
            raise ValueError(f"{name} cannot be loaded as a model that {task}. Check --pretrained. {error}") from None
        if FLAGS.lora_rank:
            model.backbone.enable_lora(FLAGS.lora_rank)
    return model


def sequence_length(model: keras.Model, texts: np.ndarray) -> int:
    """Enough for 99 of 100 texts, since every row is padded to it."""
    most = getattr(model.backbone, "max_sequence_length", math.inf)
    if FLAGS.sequence_length:
        if FLAGS.sequence_length > most:
            raise ValueError(f"The model takes at most {most} tokens. Pass a lower --sequence_length.")
        return int(FLAGS.sequence_length)
    lengths = [len(each) for each in model.preprocessor.tokenizer(texts[:_MEASURED_TEXTS].tolist())]
    return int(min(8 * math.ceil((np.percentile(lengths, 99) + 2) / 8), _MOST_TOKENS, most))  # 2 mark its ends


def batches(texts: Texts, preprocessor: keras.Layer, shuffle: bool) -> tfpar.data.Pipeline:
    """Each worker tokenizes its own rows, once."""
    source = (texts.texts, texts.labels) if texts.class_names else texts.texts
    return tfpar.data.pipeline(source, FLAGS.batch_size, preprocessor.__call__, shuffle=shuffle, seed=FLAGS.seed)


def fine_tune(model: keras.Model, train: Texts, validation: Texts, checkpoints: Path) -> dict[str, list[float]]:
    preprocessor, model.preprocessor = model.preprocessor, None
    data, held_out = batches(train, preprocessor, shuffle=True), batches(validation, preprocessor, shuffle=False)
    steps, peak = FLAGS.epochs * len(data), FLAGS.learning_rate or (1e-3 if FLAGS.lora_rank else 5e-5)
    rate = keras.optimizers.schedules.CosineDecay(0.0, steps, warmup_target=peak, warmup_steps=max(1, steps // 10))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    metrics = {"metrics" if train.class_names else "weighted_metrics": ["accuracy"]}  # padding has the weight 0
    model.compile(keras.optimizers.AdamW(rate, global_clipnorm=1.0), loss, **metrics)
    history = tfpar.fit(model, data, epochs=FLAGS.epochs, validation_data=held_out, checkpoint_dir=checkpoints)
    model.preprocessor = preprocessor
    model.compile(**{} if train.class_names else {"sampler": "greedy"})  # so that the preset has no optimizer's state
    return history.history


def answers(model: keras.Model, class_names: list[str]) -> list[str]:
    if not class_names:
        return tfpar.generate(model, FLAGS.prompt, batch_size=FLAGS.batch_size)
    rows = keras.ops.softmax(tfpar.predict(model, FLAGS.prompt, batch_size=FLAGS.batch_size, verbose=0)).numpy()
    return [f"{class_names[p.argmax()]} ({p.max():.0%}): {text}" for text, p in zip(FLAGS.prompt, rows, strict=True)]


def main() -> None:
    output = locations.as_path(FLAGS.output_dir or f"runs/{Path(FLAGS.dataset).stem}")
    table = text_table.read(FLAGS.dataset, FLAGS.text_column, FLAGS.label_column, FLAGS.task)
    (train, validation), names = table.split(FLAGS.validation_fraction, FLAGS.seed), table.class_names
    keras.utils.set_random_seed(FLAGS.seed)
    model = load_model(len(names))
    length = model.preprocessor.sequence_length = sequence_length(model, train.texts)
    goal = f"classify into {len(names)} classes" if names else "continue"
    command.say(f"Learning from {len(train.texts):,} texts, of up to {length} tokens, to {goal}.")
    history = fine_tune(model, train, validation, output / "checkpoints")
    tfpar.save(model, output / "preset")
    if tfpar.init().is_chief:
        locations.write(output / "metrics.json", json.dumps(history, indent=1).encode())
        locations.write(output / "class_names.json", json.dumps(names).encode())
    command.say(f"Validation accuracy {history['val_accuracy'][-1]:.1%}. The model is in {output / 'preset'}")
    for answer in answers(model, names) if FLAGS.prompt else ():
        command.say(answer)


if __name__ == "__main__":
    command.run(main)
