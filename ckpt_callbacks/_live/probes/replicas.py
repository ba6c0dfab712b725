"""Whether the ranks that hold a tensor whole hold the same values."""

from ckpt_callbacks._core.readings import ReplicaReading
from ckpt_callbacks._diff.measure import fingerprint
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe

_EXACT_IN_A_FLOAT = 1 << 53


class ReplicaProbe(Probe):
    tensor_readings = (ReplicaReading,)

    def read(self, occasion: Occasion) -> Found:
        if not occasion.between_ranks:
            return
        replicas, watched = self.run.index.replicas, self.watched
        kept_equal = replicas.kept_equal()
        averages = any(tracked.averages_periodically for tracked in self.run.counter.optimizers)
        drifts = replicas.drift_on_purpose or averages
        whole = [e for e in occasion.values if e in watched.trainable and not e.shard.is_sharded]
        prints = fingerprint([occasion.values[entry] for entry in whole])
        for entry, (digest, _) in zip(whole, prints, strict=True):
            replicated = id(entry.shard.tensor) in kept_equal and entry in watched.membership.groups
            # max_norm rescales the rows that this rank's batch looked up.
            replicated &= getattr(entry.module, "max_norm", None) is None
            digest %= _EXACT_IN_A_FLOAT
            yield entry, ReplicaReading(replicated, drifts, digest, digest)
