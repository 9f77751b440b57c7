"""Moving averages of weights, and optimizers besides AdamW."""
