"""Which tensors train, and what the user has declared of them."""

from ckpt_callbacks._core.readings import FlagReading, UserRuleReading
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe


class FlagProbe(Probe):
    tensor_readings = (FlagReading,)
    run_readings = (UserRuleReading,)

    def read(self, occasion: Occasion) -> Found:
        watched = self.watched
        yield None, UserRuleReading(occasion.logged and bool(self.run.engine.user_rules))
        for name in watched.ignored:
            yield self.run.index.entries[name], FlagReading(ignored=True)
        for entry in watched.entries:
            trainable, frozen = entry in watched.trainable, entry.info.name in watched.expect_frozen
            yield entry, FlagReading(False, trainable, frozen, fingerprinted=not trainable)
