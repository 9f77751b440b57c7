"""The plugins that ship with fvtrain. Methods among them use only the API that outsiders have."""

import logging

# Where torchao is installed, diffusers and peft import it, and these warnings come with that.
for _logger, _words in {
    "torchao": "Failed to load",
    "torch.utils._pytree": "is an Enum subclass",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor",
}.items():
    logging.getLogger(_logger).addFilter(lambda record, w=_words: w not in str(record.msg))  # type: ignore[misc]
