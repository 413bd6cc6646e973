"""Answer matching, perplexity, classifiers and intervals."""
