"""From a model or its pictures to scores: `eval`, `compare`, and scores during training."""
