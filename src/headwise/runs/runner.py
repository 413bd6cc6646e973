"""The runner, which splits a model's work into shards, runs them locally or on Ray, and caches them in its directory.

A shard's key hashes the model, the release, the edit, the token ids and the settings, but never a title or a path.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from headwise import progress
from headwise.edits.edit import Edit, prepare_edits
from headwise.errors import InputError
from headwise.io import storage
from headwise.loader import load
from headwise.model import Model
from headwise.modeling.digest import compute_model_digest
from headwise.modeling.tokenizer import Prompt
from headwise.options import SamplingParams
from headwise.progress import log
from headwise.runs import outputs
from headwise.runs.cache import compute_cache_key, get_versions, link_cached_results, remove_activation_cache
from headwise.runs.executors import Executor, create_executor
from headwise.runs.hidden_states import HiddenStateCache
from headwise.runs.options import RunOptions
from headwise.runs.run_directory import FORMAT, SUMMARY_FILE, RunDirectory, lock_run_directory
from headwise.runs.summary import Header, ModelInfo
from headwise.runs.variants import BASE_VARIANTS, Variant, Variants

ShardFunction = Callable[
    [Model, Sequence[Any], Sequence[Edit]], Sequence[Sequence[Any]]
]  # a value for each edit and item


@dataclass
class Runner:
    model: Model
    directory: RunDirectory
    header: Header
    _executor: Executor
    _get_model_digest: Callable[[Model], str]
    _staged_edits: dict[str, tuple[str, Edit]] = field(default_factory=dict)
    """By name, each edit that `finish` will publish, after the directory that it belongs in."""
    _staged_documents: dict[str, Any] = field(default_factory=dict)
    state_cache: HiddenStateCache = field(default_factory=HiddenStateCache)
    _values: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    """What `map_shards` has returned, by the computation's key and the edit's digest, and then by item digest."""

    @property
    def model_digest(self) -> str:
        return self._get_model_digest(self.model)

    def add_note(self, text: str) -> None:
        """Add `text` to the notes of the report, once."""
        if text not in self.header.notes:
            self.header.notes.append(text)

    def compute_cached(self, title: str, cache_inputs: Any, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """Return the cached result of `compute`, which must depend only on the model and the JSON `cache_inputs`."""
        log.info("%s", title)
        key = self._compute_key(self.model, cache_inputs)
        if not self.directory.has_shard(key):
            self.directory.save_shard(key, compute())
        return self.directory.read_shard(key)

    def map_shards(
        self,
        title: str,
        compute_shard: ShardFunction,
        cache_inputs: Any,
        get_items: Callable[[Variant], Sequence[Any]],
        variants: Variants,
        shard_size: int | None = None,
    ) -> dict[str, list[Any]]:
        """Return, by variant, the value of `compute_shard` for each item that `get_items` gives for that variant.

        `cache_inputs` is a JSON value that identifies `compute_shard` and all else that it depends on. Variants that
        differ only in their edit run together, so that the engine shares their computation. An item that an earlier
        call computed under all of those edits is not computed again.
        """
        edits_by_group: dict[Variant, dict[str, Edit]] = defaultdict(dict)
        for label, variant in variants.items():
            edits_by_group[replace(variant, edit=Edit(), strength=None, description="")][label] = variant.edit
        values: dict[str, list[Any]] = {}
        for group, edits in edits_by_group.items():
            model = group.model or self.model
            items = get_items(group)
            digests = [storage.compute_digest(item) for item in items]
            key = self._compute_key(model, cache_inputs)
            known_values = {edit: self._values.setdefault((key, edit.digest), {}) for edit in edits.values()}
            pending_edits = [edit for edit, known in known_values.items() if not known.keys() >= set(digests)]
            missing_digests = {digest for edit in pending_edits for digest in set(digests) - known_values[edit].keys()}
            pending_items = {d: item for d, item in zip(digests, items, strict=True) if d in missing_digests}
            shards = self._split_into_shards(list(pending_items.values()), shard_size)
            new_values = self._compute_shards(title, compute_shard, cache_inputs, shards, pending_edits, model)
            for edit, edit_values in zip(pending_edits, new_values, strict=True):
                for digest, value in zip(pending_items, edit_values, strict=True):
                    known_values[edit].setdefault(digest, value)
            for label, edit in edits.items():
                known = known_values[edit]
                values[label] = [known[digest] for digest in digests]
        return {label: values[label] for label in variants}

    def generate(
        self, title: str, prompts: Sequence[Prompt], variants: Variants, sampling_params: SamplingParams
    ) -> dict[str, list[str]]:
        """Return each variant's continuation of each of `prompts`. Sorting keeps a common prefix within a shard."""
        prompt_keys = [repr(prompt) for prompt in prompts]
        distinct_prompts = dict(sorted(dict(zip(prompt_keys, prompts, strict=True)).items()))

        def encode_prompts(variant: Variant) -> list[list[int]]:
            model = variant.model or self.model
            return model.tokens.encode(
                [
                    variant.build_prompt(model, prompt, sampling_params.max_new_tokens)
                    for prompt in distinct_prompts.values()
                ]
            )

        texts: dict[str, list[str]] = {}
        for banned_token_ids in dict.fromkeys(variant.banned_token_ids for variant in variants.values()):
            matching_variants = {
                label: variant for label, variant in variants.items() if variant.banned_token_ids == banned_token_ids
            }
            variant_params = replace(sampling_params, banned=banned_token_ids)
            texts |= self.map_shards(
                title,
                partial(_generate_shard, variant_params),
                variant_params.to_settings(),
                encode_prompts,
                matching_variants,
            )
        index_by_key = {key: index for index, key in enumerate(distinct_prompts)}
        return {label: [texts[label][index_by_key[key]] for key in prompt_keys] for label in variants}

    def get_edit_directory(self, name: str) -> Path:
        """Return the directory in which `finish` publishes the accepted edit `name`."""
        return self.directory.path / outputs.EDITS / name

    def save_edit(self, name: str, edit: Edit, **notes: Any) -> None:
        """Stage an accepted `edit`, which `finish` publishes at `edits/NAME`. The last call for a `name` counts."""
        self._staged_edits[name] = (outputs.EDITS, self._annotate_edit(edit, notes))

    def save_candidate(self, name: str, edit: Edit, **notes: Any) -> None:
        """Stage an `edit` that was not accepted, which `finish` publishes at `candidates/NAME`."""
        self._staged_edits[name] = (outputs.CANDIDATES, self._annotate_edit(edit, notes))

    def stage_json(self, name: str, document: Any) -> None:
        """Stage a JSON `document`, which `finish` publishes as `NAME.json`."""
        self._staged_documents[name] = document

    def finish(self, result: msgspec.Struct, **tables: pd.DataFrame) -> Path:
        """Publish all staged files, `tables` and the summary of `result` together, and return the run directory.

        They replace all outputs of an earlier run, so an edit that was not staged again is withdrawn.
        """
        run_directory = self.directory.path
        remove_activation_cache(self.directory.work_directory)
        with storage.create_scratch_directory(run_directory) as staging_directory:
            for name, table in tables.items():
                RunDirectory(staging_directory).write_table(name, table)
            for name, document in self._staged_documents.items():
                storage.write_json(staging_directory / f"{name}.json", document)
            for name, (parent_name, edit) in self._staged_edits.items():
                edit.save(staging_directory / parent_name / name)
            archive_directory = outputs.plan_archive(run_directory, staging_directory)
            if archive_directory is not None:
                self.add_note(
                    "This run replaced earlier results in its directory. They are kept, with their edits, summary and "
                    f"report, in {archive_directory.relative_to(run_directory).as_posix()}."
                )
            summary = {"format": FORMAT, **msgspec.to_builtins(self.header), **msgspec.to_builtins(result)}
            storage.write_json(staging_directory / SUMMARY_FILE, summary)
            outputs.publish_outputs(run_directory, staging_directory, archive_directory)
        return run_directory

    def _annotate_edit(self, edit: Edit, notes: Mapping[str, Any]) -> Edit:
        """Return `edit` tied to the model, with `notes` and the settings of this run, which an export reads."""
        run_notes = msgspec.to_builtins({"command": self.header.command, "model": self.header.model, **notes})
        provenance = edit.provenance.with_run_settings(self.header.settings, run_notes["model"])
        return replace(edit, provenance=provenance).for_model(self.model, **run_notes, settings=self.header.settings)

    def _compute_key(self, model: Model, *cache_inputs: Any) -> str:
        return compute_cache_key(self.model_digest, self._get_model_digest(model), *cache_inputs)

    def _compute_shards(
        self,
        title: str,
        compute_shard: ShardFunction,
        cache_inputs: Any,
        shards: list[Sequence[Any]],
        edits: Sequence[Edit],
        model: Model,
    ) -> list[list[Any]]:
        """Compute each pair of `shards` and `edits` that is not cached, and return all values by edit."""
        keys_by_shard = []
        for shard in shards:
            shard_key = self._compute_key(model, cache_inputs, shard)
            keys_by_shard.append({edit: storage.compute_digest([shard_key, edit.digest]) for edit in edits})
        missing_edits = [[edit for edit in keys if not self.directory.has_shard(keys[edit])] for keys in keys_by_shard]
        pending_indices = [index for index in range(len(shards)) if missing_edits[index]]
        if pending_indices:
            log.info("%s", title)

        jobs = ((shards[index], missing_edits[index]) for index in pending_indices)
        run_shard = partial(_run_shard, compute_shard)
        if model is self.model:
            results = self._executor.map(run_shard, jobs)
        else:  # the workers hold only `self.model`
            results = enumerate(run_shard(model, job) for job in jobs)
        with progress.track_task(title, sum(len(shards[index]) for index in pending_indices)) as advance:
            for job_index, values_by_edit in results:
                index = pending_indices[job_index]
                for edit, values in zip(missing_edits[index], values_by_edit, strict=True):
                    self.directory.save_shard(keys_by_shard[index][edit], pd.DataFrame({"value": list(values)}))
                advance(len(shards[index]))
        return [
            [value for keys in keys_by_shard for value in self.directory.read_shard(keys[edit]).value] for edit in edits
        ]

    def _split_into_shards(self, items: Sequence[Any], shard_size: int | None) -> list[Sequence[Any]]:
        shard_count = math.ceil(len(items) / (shard_size or self._get_shard_size(len(items))))
        return [items[len(items) * i // shard_count : len(items) * (i + 1) // shard_count] for i in range(shard_count)]

    def _get_shard_size(self, item_count: int) -> int:
        """Return a size that limits a shard to a few minutes and allows parallel workers, yet decodes efficiently."""
        if self.model.engine.device.type == "cuda":
            return max(1024, min(16384, int(5e13 / self.model.engine.parameter_count)))
        return max(128, min(2048, item_count // 16, int(3e11 / self.model.engine.parameter_count)))


def _run_shard(
    compute_shard: ShardFunction, model: Model, job: tuple[Sequence[Any], Sequence[Edit]]
) -> Sequence[Sequence[Any]]:
    return compute_shard(model, *job)


def _generate_shard(
    sampling_params: SamplingParams, model: Model, prompts: Sequence[list[int]], edits: Sequence[Edit]
) -> list[list[str]]:
    return model.engine.generate(prompts, prepare_edits(edits, model.architecture), model.tokens, sampling_params)


@contextmanager
def open_run(
    command: str, model: Model, options: RunOptions, inputs: Mapping[str, str], variants: Variants = BASE_VARIANTS
) -> Iterator[Runner]:
    """Lock the run directory, and yield its runner.

    `inputs` holds a digest of each data file, and `variants` the edits that the user supplied. A directory in
    `options.out` accepts other edits and adjustable options. By default those get a new directory, so that no result is
    lost, and it links the cached shards of runs with the same fixed settings.
    """
    get_model_digest = cache(lambda model: compute_model_digest(model.architecture.model, model.tokens))
    info = msgspec.convert(model.describe(), ModelInfo)
    load_settings = {name: getattr(info, name) for name in ("dtype", "quantisation", "bos")}
    # Releases up to 0.3 stored digests of their own row types as "NAME content". Those cannot be compared with these.
    input_digests = {f"{kind} content digest": value for kind, value in inputs.items()}
    settings = {"model": info.name, **load_settings, **options.get_fixed_settings(), **input_digests}
    model_name = re.sub(r"[^\w.]+", "-", Path(model.name).name).strip("-.")
    family_name = f"{command}-{model_name}-{storage.compute_digest([settings, get_model_digest(model)])[:6]}"
    variant_digests = [
        (variant.edit.digest, variant.model and get_model_digest(variant.model)) for variant in variants.values()
    ]
    output_directory = options.out or Path(
        "runs", f"{family_name}-{storage.compute_digest([options.to_settings(), variant_digests])[:6]}"
    )
    with ExitStack() as stack:
        if options.ray is None:
            executor = stack.enter_context(create_executor(lambda: model))
        elif model.load_arguments is None:
            raise InputError("Ray's workers load the model themselves, so give its name or a directory that they share")
        else:
            load_arguments: dict[str, Any] = model.load_arguments | {"dtype": info.dtype}
            executor = stack.enter_context(create_executor(partial(load, **load_arguments), ray=options.ray, gpus=True))
        header = Header(
            command, get_versions(), info, options.seed, options.to_settings(), notes=[], inputs=dict(inputs)
        )
        directory = stack.enter_context(lock_run_directory(output_directory, command, settings))
        if not options.out:
            for sibling_directory in Path("runs").glob(f"{family_name}-*"):
                link_cached_results(RunDirectory(sibling_directory).work_directory, directory.work_directory)
        yield Runner(model, directory, header, executor, get_model_digest)
