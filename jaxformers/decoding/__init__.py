"""Generation: logit rules, sampling, beam search and the one compiled loop."""
