"""An in-memory fake of TensorBoard's `SummaryWriter`."""


class FakeSummaryWriter(dict):
    """Maps each tag, without its "head/" prefix, to a dict from step to value."""

    def add_scalar(self, tag, value, step):
        values_by_step = self.setdefault(tag.removeprefix("head/"), {})
        values_by_step[step] = value
