"""The stored result of patching an edit's heads in the base model. This module does not import torch."""

import msgspec

from headwise.measure.estimate import Estimate


class HeadPatching(msgspec.Struct, frozen=True):
    """How much the logit difference of obeying an instruction changes when heads read a prompt without it."""

    removal: Estimate
    """The change when the whole model reads that prompt."""
    edited_heads: Estimate
    random_heads: Estimate
    """The mean over random sets with as many heads in each layer as the edit has."""
    top_heads: Estimate
    """For `top_head_names`."""
    top_head_names: list[str]
    """As many heads as the edit has, by their estimated effect on these prompts, the largest first."""
    advantage: Estimate
    """`edited_heads` minus `random_heads`. It is negative if the edited heads carry more of the instruction."""
