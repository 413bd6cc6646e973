"""Training every head's lens at once, from a corpus to a lens directory."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgspec

from headwise.errors import InputError
from headwise.interpretability.lenses import Lens
from headwise.io import storage
from headwise.model import Model
from headwise.modeling.digest import compute_model_digest
from headwise.options import as_tuple
from headwise.papers.corpus.corpora import iter_documents
from headwise.pipelines.train_lens.options import LensTrainingOptions
from headwise.runs import run_directory
from headwise.runs.cache import compute_cache_key, get_checkpoint_path
from headwise.training.config import TrainingConfig
from headwise.training.distributed import open_process_group
from headwise.training.lens_trainer import LensTrainer, compute_validation_kl
from headwise.training.loop import run_training_loop

WINDOW = 64  # tokens
_PASSAGE_CHARACTERS = 320  # nearly always enough to fill a window
_MAX_CORPUS_CHARACTERS = 200_000_000  # passages are drawn from this much of a corpus
_MIN_PASSAGES = 8
_VALIDATION_WINDOWS = 16
_CALIBRATION_WINDOWS = 16


def sample_windows(model: Model, options: LensTrainingOptions) -> tuple[list[list[int]], list[list[int]]]:
    """Return training and validation windows of token ids, drawn from the corpus by reservoir sampling."""
    sample_size = options.steps * -(-options.tokens // WINDOW) + _VALIDATION_WINDOWS
    rng = random.Random(options.seed)
    reservoir: list[str] = []
    for index, passage in enumerate(_read_passages(options)):
        if index < sample_size:
            reservoir.append(passage)
        elif (slot := rng.randrange(index + 1)) < sample_size:
            reservoir[slot] = passage
    passages = list(dict.fromkeys(reservoir))
    if len(passages) < _MIN_PASSAGES:
        min_characters = _MIN_PASSAGES * _PASSAGE_CHARACTERS
        raise InputError(f"the corpus is too small to train on: it needs at least {min_characters:,} characters")
    rng.shuffle(passages)
    window_length = min(WINDOW, model.engine.max_model_len or WINDOW)
    windows = [token_ids[:window_length] for token_ids in model.tokens.encode(passages)]
    validation_count = min(_VALIDATION_WINDOWS, len(windows) // 4)
    return windows[validation_count:], windows[:validation_count]


def _read_passages(options: LensTrainingOptions) -> Iterator[str]:
    """Yield passages of the corpus. Short documents, such as a book's lines, are joined; long ones split at spaces."""
    buffer = ""
    character_count = 0
    for document in iter_documents(as_tuple(options.corpus), field=options.field, encoding=options.encoding):
        buffer = f"{buffer} {document}".lstrip()
        character_count += len(document)
        start = 0
        while len(buffer) - start > _PASSAGE_CHARACTERS:
            end = max(buffer.rfind(" ", start, start + _PASSAGE_CHARACTERS), start + _PASSAGE_CHARACTERS // 2)
            yield buffer[start:end].strip() or "."
            start = end
        buffer = buffer[start:]
        if character_count > _MAX_CORPUS_CHARACTERS:
            return


def run(load: Callable[[], Model], options: LensTrainingOptions) -> Lens:
    model = load()
    engine = model.engine
    layers = range(model.n_layers)
    batch_size = -(-options.tokens // WINDOW)
    training_windows, validation_windows = sample_windows(model, options)
    inputs = {
        "weights": compute_model_digest(model.architecture.model, model.tokens),
        **options.to_settings(),
        "corpus content": storage.compute_digest([training_windows, validation_windows]),
    }
    config = TrainingConfig(steps=options.steps, learning_rate=options.learning_rate).fill_defaults()
    work_directory = run_directory.RunDirectory(Path(options.out)).work_directory
    checkpoint_path = get_checkpoint_path(work_directory, compute_cache_key("lens", inputs))
    with ExitStack() as stack:
        group = stack.enter_context(open_process_group())
        rank = group.rank
        world_size = group.world_size
        if world_size > batch_size:
            raise InputError(f"{world_size} processes need --tokens of at least {world_size * WINDOW}")
        if rank == 0:
            stack.enter_context(
                run_directory.lock_run_directory(options.out, "lens train", {"model": model.describe(), **inputs})
            )
        trainer = LensTrainer(engine, training_windows[:_CALIBRATION_WINDOWS], layers)
        parameters = {"change": trainer.map_offset, "shift": trainer.bias_offset}
        for step in run_training_loop(parameters, config, checkpoint_path, group=group):
            local_indices = range(step * batch_size + rank, (step + 1) * batch_size, world_size)
            batch = [training_windows[index % len(training_windows)] for index in local_indices]
            trainer.backward(batch, seed=step * world_size + rank)
            group.sum_tensors(parameter.grad for parameter in parameters.values() if parameter.grad is not None)
        lens = trainer.build_lens()
        if rank == 0:
            validation_kl = msgspec.to_builtins(compute_validation_kl(engine, validation_windows, lens, layers))
            lens = replace(lens, notes={"settings": options.to_settings(), "held_out_kl": validation_kl})
            lens.save(Path(options.out))
    return lens
