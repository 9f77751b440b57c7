"""Validation on a run's own first samples, whose text and images need no files of their own."""

from collections.abc import Sequence

from fvtrain import Batch, Run
from fvtrain_plugins.api import image_fields, shape_of
from fvtrain_plugins.evaluation.sample_set import Job, SampleSet
from fvtrain_plugins.sampling.request import Request


class DataSamples(SampleSet):
    """The first `count` samples of the run's first update, which all have one shape."""

    def __init__(self, run: Run, count: int, seeds: Sequence[int], batch: int) -> None:
        first_update = run.batches(1)[0][0]
        count = min(count, first_update.update_size)
        source = Batch(run, 1, 0, range(count), first_update.update_size)
        jobs = [Job(number, seed, number) for number in range(count) for seed in seeds]
        super().__init__(run, source.data["prompts"], jobs, batch)
        self.shape = shape_of(source)
        for number in range(count):
            self.text[number] = source.data["text"][number]
            for name in image_fields(run):
                self.image_fields[name][number] = source.data[name][number]

    def request(self, numbers: range) -> Request:
        request = super().request(numbers)
        request.shape = self.shape
        return request
