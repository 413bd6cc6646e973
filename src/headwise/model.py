"""The public `Model` class, which validates arguments and delegates to the engine and to `interpretability`."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from headwise.edits.edit import Edit, prepare_edits
from headwise.edits.heads import Head
from headwise.edits.hook import Deltas
from headwise.engine.attention_patterns import read_patterns
from headwise.engine.engine import Engine
from headwise.engine.sampler import Sampler
from headwise.engine.streaming import ReplyStream, open_stream
from headwise.errors import InputError
from headwise.interpretability import (
    activation_patching,
    activations,
    attribution,
    lenses,
    likelihood,
    ov_circuits,
    predictions,
)
from headwise.interpretability.activations import Activations
from headwise.interpretability.arguments import (
    Answers,
    Prompts,
    Texts,
    as_list,
    as_prompt,
    as_prompt_list,
    broadcast_to_prompts,
    parse_answer_sets,
    parse_continuations,
    require_positive,
)
from headwise.interpretability.attention_scores import AttentionScores, HeadKind, sample_repeated_sequences, score_heads
from headwise.interpretability.citations import citing
from headwise.interpretability.citations.head_cache import load_or_select_heads
from headwise.interpretability.citations.result import CitationHeads, Citations
from headwise.interpretability.citations.scoring import score_examples
from headwise.interpretability.contrast import AnswerContrast
from headwise.interpretability.edge_patching import circuit as edge_circuit
from headwise.interpretability.edge_patching.schedule import DEFAULT_TRAINING_STEPS
from headwise.interpretability.effects import Effects, SetEffects
from headwise.interpretability.hooks import Hooks, generate_with_hooks, run_with_hooks
from headwise.interpretability.logit_lens import LogitLens, apply_logit_lens
from headwise.interpretability.patching_metrics import Metric, build_contrast
from headwise.interpretability.positions import Positions
from headwise.interpretability.residual_patching import EmbeddingNoise, ResidualEffects, patch_residual_stream
from headwise.modeling.tokenizer import Prompt, TokenizerWrapper, is_token_ids
from headwise.options import SamplingParams


class Model:
    """A causal language model whose heads can be read and edited. `load` creates one.

    A prompt is a text, a conversation, or token ids as a list or a tensor. Token ids get no BOS and no chat template.
    """

    def __init__(self, engine: Engine, tokens: TokenizerWrapper, load_arguments: dict[str, Any] | None) -> None:
        self.engine = engine
        self.tokens = tokens
        self.architecture = engine.architecture
        self.load_arguments = load_arguments  # the arguments of `load`, if another process could repeat them
        self.name: str = self.architecture.name
        self.n_layers: int = self.architecture.n_layers
        self.n_heads: int = self.architecture.n_heads
        self._citation_heads: CitationHeads | None = None

    def generate(
        self,
        prompts: Prompts,
        edit: Edit | None = None,
        *,
        streamer: Any = None,
        hooks: Hooks | None = None,
        **sampling_params: Any,
    ) -> list[str]:
        """Each prompt's continuation, without the stop text. The options are the fields of `SamplingParams`.

        `streamer` is a transformers `TextStreamer` or `TextIteratorStreamer`, and requires one prompt. It receives the
        returned text in chunks, after the prompt unless it has `skip_prompt=True`. `hooks` are as in `run_with_hooks`;
        they see the whole sequence at every step, so generation with them has no KV cache.
        """
        if streamer is None:
            return self._generate_texts(prompts, [edit], sampling_params, hooks=hooks)[0]
        with open_stream(streamer, self.tokens) as reply_stream:
            return self._generate_texts(prompts, [edit], sampling_params, reply_stream, hooks)[0]

    def sweep(self, prompts: Prompts, edits: Iterable[Edit | None], **sampling_params: Any) -> list[list[str]]:
        """`generate` under each edit. The edits share all work below the layer at which they differ."""
        return self._generate_texts(prompts, edits, sampling_params)

    def logprobs(self, prompts: Prompts, continuations: Answers, edit: Edit | None = None) -> Tensor:
        """[prompt]: the log-probability of each continuation, a text or token ids, summed over its tokens."""
        prompt_list = as_prompt_list(prompts)
        pairs = self.tokens.encode_pairs(prompt_list, parse_continuations(continuations, prompt_list))
        return likelihood.compute_sequence_logprobs(self.engine, pairs, [self._prepare_deltas(edit)])[0]

    def perplexity(
        self,
        text: str | Sequence[int] | Tensor,
        edit: Edit | None = None,
        window: int | None = None,
        stride: int | None = None,
    ) -> float:
        """The perplexity of `text` or of token ids. By default `window` is at most 1,024 tokens, and `stride` half."""
        prompts = as_prompt_list(text) if isinstance(text, list | tuple | Tensor | np.ndarray) else []
        if isinstance(text, str):
            (token_ids,) = self.tokens.tokenize([text])
        elif len(prompts) == 1 and is_token_ids(prompts[0]):
            (token_ids,) = self.tokens.encode(prompts)
        else:
            raise InputError(f"perplexity takes one text or its token ids, not a {type(text).__name__}")
        pairs = likelihood.build_windows(self.engine, self.tokens, token_ids, window, stride)
        logprobs = likelihood.compute_token_logprobs(self.engine, pairs, [self._prepare_deltas(edit)])
        return float((-logprobs.double().mean()).exp())

    def logits(self, prompts: Prompts, edit: Edit | None = None, *, positions: Positions = -1) -> Tensor:
        """[prompt, vocabulary]: the next-token logits. With several `positions`, [prompt, position, vocabulary]."""
        sequences = self._encode_prompts(prompts)
        return predictions.compute_logits(self.engine, sequences, positions, self._prepare_deltas(edit))

    def compute_losses(self, prompts: Prompts, edit: Edit | None = None, *, positions: Positions = None) -> Tensor:
        """[prompt, position]: the cross-entropy of the token after each position, in nats, padded with zeros.

        A prompt's last token has no loss, so position -1 is the prediction of that token.
        """
        sequences = self._encode_prompts(prompts)
        return predictions.compute_losses(self.engine, sequences, positions, self._prepare_deltas(edit))

    def run_with_hooks(
        self, prompts: Prompts, hooks: Hooks, edit: Edit | None = None, *, positions: Positions = -1
    ) -> Tensor:
        """As `logits`, while `hooks` read or replace activations. All prompts are one batch, and gradients flow.

        `hooks` is a dict from names such as "5.residual" to functions, or a list of `Hook`, which documents the names.
        """
        return run_with_hooks(self.engine, self._encode_prompts(prompts), hooks, positions, self._prepare_deltas(edit))

    def apply_logit_lens(
        self,
        prompts: Prompts,
        positions: Positions = -1,
        edit: Edit | None = None,
        *,
        layers: Iterable[int] | None = None,
    ) -> LogitLens:
        """Each layer's prediction: the residual stream after its block, through the final norm and the unembedding."""
        sequences = self._encode_prompts(prompts)
        return apply_logit_lens(self.engine, self.tokens, sequences, positions, layers, self._prepare_deltas(edit))

    def score_heads(
        self, kind: HeadKind, prompts: Prompts | None = None, edit: Edit | None = None, *, seed: int = 0
    ) -> AttentionScores:
        """Each head's "induction", "previous_token" or "duplicate_token" score, from its attention pattern.

        Without `prompts`, `seed` draws 8 sequences of 32 random tokens, and each is repeated once.
        """
        if prompts is None:
            sequences = sample_repeated_sequences(self.engine, self.tokens, seed)
        else:
            sequences = self._encode_prompts(prompts)
        return score_heads(self.engine, kind, sequences, self._prepare_deltas(edit))

    def activations(
        self,
        prompts: Prompts,
        kinds: Texts = "residual",
        positions: Positions = -1,
        edit: Edit | None = None,
        *,
        layers: Iterable[int] | None = None,
    ) -> Activations:
        """Read "heads", "mlps", "residual" or "attention" at one position, a list or slice of them, or all (None)."""
        sequences = self._encode_prompts(prompts)
        return activations.collect_activations(
            self.engine, self.tokens, sequences, as_list(kinds, "kinds"), positions, layers, self._prepare_deltas(edit)
        )

    def attribute(
        self, prompts: Prompts, toward: Answers, against: Answers | None = None, edit: Edit | None = None
    ) -> attribution.Attribution:
        """Each head's direct contribution to the log-probability of `toward` minus that of `against`.

        Answers are scored in full, with teacher forcing; for single tokens this is the logit difference. An answer is
        a text, token ids, or a set whose scores are averaged; give one for all prompts, or a list with one for each.
        Without `against`, each answer token's logit is compared with the mean logit of the vocabulary.
        """
        contrast = self._build_contrast(prompts, toward, against)
        return attribution.compute_attribution(self.engine, self.tokens, contrast, self._prepare_deltas(edit))

    def patch(
        self,
        prompts: Prompts,
        sources: Prompts | None = None,
        toward: Answers | None = None,
        against: Answers | None = None,
        *,
        metric: Metric = "logit_difference",
        component: Literal["head", "residual"] = "head",
        by: Literal["head", "position"] = "head",
        into: Texts | None = None,
        top: int | None = None,
        noise: EmbeddingNoise | None = None,
        source_model: Model | None = None,
        edit: Edit | None = None,
    ) -> Effects | ResidualEffects:
        """The change in `metric` when one head's or MLP's output comes from the corrupted prompt, as `Effects`.

        `metric` is "logit_difference", with answers as in `attribute`; "logprob" or "probability" of `toward`; "kl",
        which is KL(unpatched ‖ patched) at the last position; or a function from one prompt's next-token logits
        [1, vocabulary], and optionally its index, to a tensor of one value.

        `by="position"` replaces one position at a time. With `into`, such as `["9.9.q", "10.mlp"]` or `"logits"`, the
        change reaches only those inputs, directly or through MLPs. With `top`, a gradient estimates every effect, and
        only that many heads are measured exactly; "kl" has no gradient there, so all are measured.

        `component="residual"` with `by="position"` replaces the residual stream after each block, and returns
        `ResidualEffects`. With `noise` on the prompts' embeddings, that is causal tracing. `source_model`, such as a
        fine-tune, runs the sources, without `edit`. With either, `sources` defaults to `prompts`.
        """
        if component not in ("head", "residual"):
            raise InputError(f'component must be "head" or "residual", not {component!r}')
        if component == "head" and noise is not None:
            raise InputError('noise needs component="residual"')
        if component == "residual" and (by != "position" or into is not None or top is not None):
            raise InputError('component="residual" needs by="position", and takes neither into nor top')
        prompts = as_prompt_list(prompts)
        if sources is None and noise is not None:
            sources = prompts
        replacement = self._build_patching(prompts, sources, toward, against, into, edit, metric, source_model)
        if component == "residual":
            return patch_residual_stream(replacement, noise)
        return replacement.patch_each_component(by, top)

    def ablate(
        self,
        prompts: Prompts,
        toward: Answers | None = None,
        against: Answers | None = None,
        to: Literal["mean", "zero"] = "mean",
        *,
        metric: Metric = "logit_difference",
        mean_over: Prompts | None = None,
        by: Literal["head", "position"] = "head",
        top: int | None = None,
        edit: Edit | None = None,
    ) -> Effects:
        """As `patch`, but the output becomes zero, or its mean over all tokens of the prompts or of `mean_over`."""
        return self._build_ablation(prompts, toward, against, to, mean_over, edit, metric).patch_each_component(by, top)

    def patch_sets(
        self,
        prompts: Prompts,
        sources: Prompts | None = None,
        toward: Answers | None = None,
        against: Answers | None = None,
        *,
        sets: Iterable[Iterable[activation_patching.Component]],
        metric: Metric = "logit_difference",
        into: Texts | None = None,
        source_model: Model | None = None,
        edit: Edit | None = None,
    ) -> SetEffects:
        """As `patch`, for each set of heads and MLPs at once: `sets=[["9.9", "9.6"], ["9.9", "10.mlp"]]`."""
        replacement = self._build_patching(prompts, sources, toward, against, into, edit, metric, source_model)
        return replacement.patch_each_set(sets)

    def ablate_sets(
        self,
        prompts: Prompts,
        toward: Answers | None = None,
        against: Answers | None = None,
        to: Literal["mean", "zero"] = "mean",
        *,
        metric: Metric = "logit_difference",
        mean_over: Prompts | None = None,
        sets: Iterable[Iterable[activation_patching.Component]],
        edit: Edit | None = None,
    ) -> SetEffects:
        """As `ablate`, for each set of heads and MLPs at once."""
        return self._build_ablation(prompts, toward, against, to, mean_over, edit, metric).patch_each_set(sets)

    def find_circuit(
        self,
        prompts: Prompts,
        sources: Prompts,
        toward: Answers,
        against: Answers | None = None,
        edge_count: int = 250,
        *,
        training_steps: int = DEFAULT_TRAINING_STEPS,
        seed: int = 0,
    ) -> edge_circuit.EdgeCircuit:
        """The `edge_count` edges between heads, MLPs, the input and the logits that best reproduce the behaviour.

        Every other edge carries its value from the corrupted prompts `sources`. EAP-IG scores all edges, and
        `training_steps` steps of mask learning refine the selection; 0 keeps EAP-IG's. Answers are as in `attribute`.
        """
        return edge_circuit.find_circuit(
            self.engine, self._build_patching, prompts, sources, toward, against, edge_count, training_steps, seed
        )

    def cite_sources(
        self,
        prompts: Prompts,
        replies: citing.Replies,
        sources: citing.Sources | None = None,
        *,
        edit: Edit | None = None,
        heads: CitationHeads | Texts | None = None,
        verify: int = 0,
    ) -> Citations:
        """How much each reply, and each of its sentences, uses each source in its prompt, and depends on them at all.

        `sources` has a list of texts or `Span`s for each prompt; by default they are the sentences of its documents.
        `heads` defaults to `select_citation_heads()`. The `verify` highest-scoring sources of each reply are also
        removed from the prompt, one at a time, to measure the drop in the reply's log-probability.
        """
        if verify != 0:
            verify = require_positive(verify, "verify")
        deltas = self._prepare_deltas(edit)
        examples = citing.build_examples(self.engine, self.tokens, as_prompt_list(prompts), replies, sources)
        citation_heads = self.select_citation_heads() if heads is None else citing.parse_heads(self.engine, heads)
        rows = score_examples(self.engine, self.tokens, examples, citation_heads, deltas)
        if verify:
            rows = citing.verify_top_sources(self.engine, self.tokens, examples, rows, verify, deltas)
        return Citations(tuple(rows), citation_heads)

    def select_citation_heads(self) -> CitationHeads:
        """The heads whose attention best predicts ablations on built-in documents. They are cached for each model."""
        if self._citation_heads is None:
            self._citation_heads = load_or_select_heads(self.engine, self.tokens)
        return self._citation_heads

    def decode_ov(self, head: str | tuple[int, int], top: int = 10) -> ov_circuits.Circuit:
        """The head's OV singular vectors, each as the `top` tokens for each sign."""
        return ov_circuits.decode_ov(self.engine, self.tokens, Head.parse(head), require_positive(top, "top"))

    def lens(
        self, prompt: Prompt, lens: lenses.Lens | str | None = None, top: int = 10, heads: Texts | None = None
    ) -> lenses.LensTokens:
        """The `top` tokens of each head at the end of `prompt`, through a trained lens or else the untrained one."""
        (sequence,) = self.tokens.encode([as_prompt(prompt)])
        selected_heads = [] if heads is None else [Head.parse(head) for head in as_list(heads, "heads")]
        resolved_lens = lenses.resolve_lens(self.engine, lens)
        top = require_positive(top, "top")
        return lenses.decode_heads(self.engine, self.tokens, resolved_lens, sequence, top, selected_heads)

    def attention(self, prompt: Prompt, head: str | tuple[int, int], edit: Edit | None = None) -> Tensor:
        """The head's attention weights: [query, key]."""
        layer, index = Head.parse(head)
        self.architecture.check_head(layer, index)
        patterns = []

        def store_pattern(_: np.ndarray, __: int, weights: Tensor) -> None:
            patterns.append(weights[0, index].clone())

        read_patterns(
            self.engine, self.tokens.encode([as_prompt(prompt)]), [layer], self._prepare_deltas(edit), store_pattern
        )
        return patterns[0]

    def describe(self) -> dict[str, Any]:
        """The model's description, as a run stores it."""
        explicit_values = {"bos": self.tokens.forced_bos, "chat": self.tokens.chat}
        return {
            "name": self.name,
            "revision": self.load_arguments and self.load_arguments["revision"],
            "trust_remote_code": bool(self.load_arguments and self.load_arguments["trust_remote_code"]),
            "quantize": self.load_arguments and self.load_arguments["quantize"],
            "family": self.architecture.family,
            "parameters": self.engine.parameter_count,
            "layers": self.n_layers,
            "heads": self.n_heads,
            "dtype": str(self.engine.module_graph.dtype).removeprefix("torch."),
            "quantisation": self.architecture.quantization,
            "device": self.engine.device.type,
            "path": "plain" if self.engine.capabilities.fallback_reason else "packed",
            "bos": self.tokens.bos,
            "chat": self.tokens.uses_chat_template,
            "thinking": self.tokens.thinking,
            "explicit_settings": [name for name, value in explicit_values.items() if value is not None],
        }

    def __repr__(self) -> str:
        return "Model({name}: {layers} layers × {heads} heads, {dtype} on {device}, {path})".format(**self.describe())

    def _generate_texts(
        self,
        prompts: Prompts,
        edits: Iterable[Edit | None],
        sampling_params: dict[str, Any],
        reply_stream: ReplyStream | None = None,
        hooks: Hooks | None = None,
    ) -> list[list[str]]:
        settings = _parse_sampling_params(sampling_params)
        variants = prepare_edits(as_list(edits, "edits"), self.architecture)
        prompts = as_prompt_list(prompts)
        prompt_token_ids = self.tokens.encode(prompts)
        self.engine.validate_prompt_lengths(prompt_token_ids, settings.max_new_tokens)
        if reply_stream and len(prompts) != 1:
            raise InputError(f"a streamer takes exactly one prompt, not {len(prompts)}")
        indices_by_stops: dict[tuple[str, ...], list[int]] = {}  # a transcript has a stop text that other prompts lack
        for index, prompt in enumerate(prompts):
            indices_by_stops.setdefault((*settings.stop, *self.tokens.get_stop_texts([prompt])), []).append(index)
        if hooks is not None and prompts:
            if len(indices_by_stops) > 1:
                raise InputError(
                    "with hooks, a model without a chat template cannot mix conversations and other prompts"
                )
            (stops,) = indices_by_stops
            self.engine.validate_banned_tokens(settings.banned)
            if reply_stream:
                reply_stream.send_prompt(prompt_token_ids[0])
            sampler = Sampler(self.tokens, replace(settings, stop=stops), prompt_token_ids, 1, reply_stream)
            return [generate_with_hooks(self.engine, prompt_token_ids, hooks, sampler, variants[0])]
        replies = np.empty((len(variants), len(prompts)), object)
        for stops, indices in indices_by_stops.items():
            batch = [prompt_token_ids[index] for index in indices]
            texts = self.engine.generate(batch, variants, self.tokens, replace(settings, stop=stops), reply_stream)
            replies[:, indices] = np.array(texts, object).reshape(len(variants), len(indices))
        return replies.tolist()

    def _encode_prompts(self, prompts: Prompts) -> list[list[int]]:
        return self.tokens.encode(as_prompt_list(prompts))

    def _prepare_deltas(self, edit: Edit | None) -> Deltas:
        return prepare_edits([edit], self.architecture)[0]

    def _build_contrast(
        self,
        prompts: Prompts,
        toward: Answers | None,
        against: Answers | None,
        metric: Metric = "logit_difference",
        edit: Edit | None = None,
    ) -> AnswerContrast:
        prompt_list = as_prompt_list(prompts)
        toward_sets = None if toward is None else parse_answer_sets(toward, prompt_list, "toward")
        against_sets = None if against is None else parse_answer_sets(against, prompt_list, "against")
        deltas = self._prepare_deltas(edit)
        return build_contrast(self.engine, self.tokens, prompt_list, toward_sets, against_sets, metric, deltas)

    def _build_patching(
        self,
        prompts: Prompts,
        sources: Prompts | None,
        toward: Answers | None,
        against: Answers | None,
        into: Texts | None = None,
        edit: Edit | None = None,
        metric: Metric = "logit_difference",
        source_model: Model | None = None,
    ) -> activation_patching.Replacement:
        if source_model is not None and not isinstance(source_model, Model):
            raise InputError(f"source_model must be a Model from `load`, not {type(source_model).__name__}")
        if sources is None and source_model is None:
            raise InputError("patching needs `sources`, the corrupted prompts, or a source_model")
        prompt_list = as_prompt_list(prompts)
        contrast = self._build_contrast(prompt_list, toward, against, metric, edit)
        source_list = prompt_list
        if sources is not None:
            source_list = broadcast_to_prompts(as_prompt_list(sources, "sources"), prompt_list, "sources")
        receivers = None if into is None else as_list(into, "into")
        replacement = activation_patching.build_patching(
            self.engine, self.tokens, contrast, self._prepare_deltas(edit), source_list, receivers
        )
        if source_model is None:
            return replacement
        return activation_patching.attach_source_model(replacement, source_model.engine, source_model.tokens)

    def _build_ablation(
        self,
        prompts: Prompts,
        toward: Answers | None,
        against: Answers | None,
        to: str,
        mean_over: Prompts | None,
        edit: Edit | None,
        metric: Metric,
    ) -> activation_patching.Replacement:
        contrast = self._build_contrast(prompts, toward, against, metric, edit)
        reference = None if mean_over is None else self._encode_prompts(mean_over)
        deltas = self._prepare_deltas(edit)
        return activation_patching.build_ablation(self.engine, self.tokens, contrast, deltas, to, reference)


def _parse_sampling_params(options: dict[str, Any]) -> SamplingParams:
    option_names = [option.name for option in fields(SamplingParams)]
    for name in options:
        if name not in option_names:
            raise InputError(f"there is no decoding option {name}; the options are {', '.join(option_names)}")
    return SamplingParams(**options)
