"""The sources of a reply in its prompt, from the attention of a few heads."""
