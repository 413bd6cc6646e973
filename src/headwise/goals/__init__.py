"""What an edit can be trained for: each goal says what it trains on and how it is scored."""
