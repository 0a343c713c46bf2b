"""Log-probs of a batch under a model: exact, without padding, each shared prefix computed once."""
