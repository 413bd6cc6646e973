"""The loss of each kind of example, from the last layer's hidden states at its scored positions."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headwise.engine.forward_pass import copy_to_device
from headwise.engine.lm_head import LMHead
from headwise.errors import InputError
from headwise.training.config import ResolvedConfig
from headwise.training.examples import Example, Objective

# From logits [row, vocabulary] and those rows' indices, to each row's loss and its gradient in the logits.
type _TokenLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def needs_base_hidden_states(objective: Objective, example: Example) -> bool:
    """Return whether the loss of `example` reads the base model's whole distribution."""
    return objective.loss is not None or example.kind == "imitated"


def compute_target_logprobs(lm_head: LMHead, examples: Sequence[Example], hidden_states: Tensor) -> Tensor:
    """Return the log-probabilities [token] of the targets of `examples`, from `hidden_states` [token, hidden size]."""
    targets = _get_targets(examples, hidden_states.device)
    return -_compute_chunked_loss(
        lm_head, hidden_states, lambda logits, row_indices: _compute_cross_entropy(logits, targets[row_indices])
    )


def compute_losses(
    lm_head: LMHead,
    objective: Objective,
    examples: Sequence[Example],
    hidden_states: Tensor,
    reference: Tensor | None,
    config: ResolvedConfig,
) -> Tensor:
    """Return the losses [example] of `examples`, which are of one kind, from `hidden_states` [token, hidden size].

    `reference` comes from the base model: its hidden states if `needs_base_hidden_states`, else for DPO examples its
    `compute_target_logprobs`, and else None.
    """
    token_counts = [example.scored_token_count for example in examples]
    if objective.loss is not None:
        assert reference is not None
        inputs = zip(examples, hidden_states.split(token_counts), reference.split(token_counts), strict=True)
        return torch.stack([_compute_custom_loss(lm_head, objective, *example_inputs) for example_inputs in inputs])

    targets = _get_targets(examples, hidden_states.device)
    token_biases = _get_token_biases(examples, hidden_states.device)

    def compute_token_loss(logits: Tensor, row_indices: Tensor) -> tuple[Tensor, Tensor]:
        if examples[0].kind != "imitated":
            return _compute_cross_entropy(logits, targets[row_indices])
        assert reference is not None
        base_logits = lm_head.compute_logits(reference[row_indices]).float()
        if token_biases:
            base_logits.scatter_add_(1, *(values[row_indices, None] for values in token_biases))
        return _compute_kl_penalty(logits, base_logits, objective, config)

    token_losses = _compute_chunked_loss(lm_head, hidden_states, compute_token_loss)
    if examples[0].kind != "preferred":
        return torch.stack([example_losses.mean() for example_losses in token_losses.split(token_counts)])
    assert reference is not None
    pairs = zip(examples, (-token_losses).split(token_counts), reference.split(token_counts), strict=True)
    return torch.stack(
        [
            compute_dpo_loss(logprobs, base_logprobs, pair.scored_lengths[0], config)
            for pair, logprobs, base_logprobs in pairs
        ]
    )


def compute_dpo_loss(logprobs: Tensor, base_logprobs: Tensor, chosen_length: int, config: ResolvedConfig) -> Tensor:
    """Return the DPO loss from `logprobs` [token]: the chosen reply's `chosen_length` tokens, then the rejected one's.

    The chosen reply's margin must exceed the base model's, as in DPO, and also zero. DPO alone is satisfied by a
    reply that has gained much and is still the less likely one.
    """
    margin = logprobs[:chosen_length].sum() - logprobs[chosen_length:].sum()
    base_margin = base_logprobs[:chosen_length].sum() - base_logprobs[chosen_length:].sum()
    preference_loss = -F.logsigmoid(config.dpo_beta * (margin - base_margin.clamp(min=0)))
    return preference_loss - config.sft_weight * logprobs[:chosen_length].mean()


def compute_kl(
    logits: Tensor, base_logits: Tensor, logit_bias: Tensor | None, forward_kl_weight: float
) -> tuple[Tensor, Tensor]:
    """Return the divergence [row] of `logits` [row, vocabulary] from `base_logits + logit_bias`, and its gradient.

    Without `logit_bias` it is the forward KL. With one it is the reverse KL, which lets rare tokens fall with the
    suppressed ones that they resemble, plus `forward_kl_weight` times the forward KL, since the reverse KL has no
    gradient where the model is certain.
    """
    target_logits = (base_logits if logit_bias is None else base_logits + logit_bias).float()
    target_probabilities = target_logits.softmax(-1)
    probabilities = logits.softmax(-1)
    normalizer_gap = _compute_logsumexp(logits, probabilities) - _compute_logsumexp(target_logits, target_probabilities)
    log_ratio = (target_logits - logits).add_(normalizer_gap[:, None])
    forward_kl = torch.linalg.vecdot(target_probabilities, log_ratio)
    if logit_bias is None:
        return forward_kl, probabilities.sub_(target_probabilities)
    reverse_kl = -torch.linalg.vecdot(probabilities, log_ratio)
    gradient = log_ratio.add_(reverse_kl[:, None] - forward_kl_weight).mul_(probabilities)
    gradient.add_(target_probabilities, alpha=forward_kl_weight).neg_()
    return reverse_kl + forward_kl_weight * forward_kl, gradient


def _compute_kl_penalty(
    logits: Tensor, base_logits: Tensor, objective: Objective, config: ResolvedConfig
) -> tuple[Tensor, Tensor]:
    """Protected tokens add only to the gradient, so that the loss stays the KL that `max_kl` limits."""
    kl, gradient = compute_kl(logits, base_logits, objective.logit_bias, config.forward_kl_weight)
    if len(objective.protected_token_ids):
        token_ids = copy_to_device(np.array(objective.protected_token_ids, np.int64), logits.device)
        logprob_change = logits.log_softmax(-1)[:, token_ids] - base_logits.log_softmax(-1)[:, token_ids]
        logprob_gradient = 2 * logprob_change / len(token_ids)
        gradient.addcmul_(logits.softmax(-1), logprob_gradient.sum(1, keepdim=True), value=-1)
        gradient.index_add_(1, token_ids, logprob_gradient)
    return kl, gradient


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = logits.softmax(-1)
    cross_entropy = _compute_logsumexp(logits, probabilities) - logits.gather(1, targets[:, None])[:, 0]
    return cross_entropy, probabilities.scatter_add_(1, targets[:, None], logits.new_full((len(targets), 1), -1))


def _compute_logsumexp(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Return each row's logsumexp from its softmax `probabilities`, whose maximum cannot underflow."""
    return logits.amax(-1) - probabilities.amax(-1).log()


def _compute_chunked_loss(lm_head: LMHead, hidden_states: Tensor, compute_token_loss: _TokenLoss) -> Tensor:
    """Return each row's loss, differentiable in `hidden_states`, with one chunk of logits in memory at a time."""
    chunk_losses = []
    chunk_gradients: list[Tensor] = []
    chunk_count = -(-len(hidden_states) // lm_head.max_chunk_rows)
    for row_indices in torch.arange(len(hidden_states), device=hidden_states.device).tensor_split(chunk_count):
        chunk = hidden_states.detach()[row_indices].requires_grad_(hidden_states.requires_grad)
        logits = lm_head.compute_logits(chunk).float()
        losses, logit_gradient = compute_token_loss(logits.detach(), row_indices)
        chunk_losses.append(losses)
        if hidden_states.requires_grad:
            chunk_gradients += torch.autograd.grad(logits, chunk, logit_gradient)
    if not hidden_states.requires_grad:
        return torch.cat(chunk_losses)
    return torch.cat(chunk_losses) + _build_surrogate(hidden_states, torch.cat(chunk_gradients))


def _compute_custom_loss(
    lm_head: LMHead, objective: Objective, example: Example, hidden_states: Tensor, base_hidden_states: Tensor
) -> Tensor:
    """Return `objective.loss` of one example. It is differentiated at once, which frees the example's logits."""
    assert objective.loss is not None
    leaf = hidden_states.detach().requires_grad_()
    with torch.enable_grad():
        logits = lm_head.compute_logits(leaf).float()
        loss = objective.loss(
            logits, lm_head.compute_logits(base_hidden_states).float(), _get_targets([example], leaf.device)
        )
    description = f"the loss of the objective {objective.name!r}"
    if not isinstance(loss, Tensor):
        raise InputError(f"{description} must be a scalar tensor, not {type(loss).__name__}")
    if loss.ndim:
        raise InputError(f"{description} must be a scalar tensor, not one of shape {tuple(loss.shape)}")
    gradient = torch.autograd.grad(loss, leaf, allow_unused=True)[0] if loss.requires_grad else None
    if gradient is None:
        raise InputError(f"{description} has no gradient; compute it from `logits` with differentiable operations")
    if not (loss.isfinite() and gradient.isfinite().all()):
        raise InputError(f"{description}, or its gradient, is not finite: the loss is {loss.item()}")
    return loss.detach().float() + _build_surrogate(hidden_states, gradient).sum()


def _build_surrogate(hidden_states: Tensor, gradient: Tensor) -> Tensor:
    """Return zeros [row] whose derivative in `hidden_states` [row, hidden size] is `gradient`."""
    return ((hidden_states - hidden_states.detach()) * gradient).sum(1)


def _get_targets(examples: Sequence[Example], device: torch.device) -> Tensor:
    token_ids = [token_id for example in examples for token_id in example.targets]
    return copy_to_device(np.array(token_ids, np.int64), device)


def _get_token_biases(examples: Sequence[Example], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """Return the token ids and the biases [token] of `examples`, or None if none has `token_biases`."""
    if not any(example.token_biases for example in examples):
        return None
    pairs = np.concatenate([example.token_biases or [(0, 0)] * example.scored_token_count for example in examples])
    return copy_to_device(pairs[:, 0].astype(np.int64), device), copy_to_device(pairs[:, 1].astype(np.float32), device)
