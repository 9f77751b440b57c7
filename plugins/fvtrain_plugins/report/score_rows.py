"""The benchmarks' import of `END`."""

from fvtrain_plugins.evaluation.score_rows import END as END
