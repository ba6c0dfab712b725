"""Whether the ranks that should hold the same values do."""

from ckpt_callbacks._core.readings import ReplicaReading
from ckpt_callbacks._core.signals import DriftReading
from ckpt_callbacks._diff.measure import fingerprint
from ckpt_callbacks._diff.samples import Sample, read, spreads
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.optimizers import TrackedOptimizer

_EXACT_IN_A_FLOAT = 1 << 53
_EXACT_IN_A_SUM = 1 << 31
_SAMPLED_VALUES = 256


class ReplicaProbe(Probe):
    tensor_readings = (ReplicaReading, DriftReading)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        # Of the plain tensors that DDP does not answer for.
        self._first_digests: dict[TensorEntry, int] = {}
        self._directions: dict[TensorEntry, float] = {}
        self._gradients: Sample | None = None
        self._wants_gradients = False

    def before_first_step(self) -> None:
        if self.run.ranks.together and not self.run.index.replicas.are_whole:
            entries = (entry for entry in self.watched.trainable if not entry.shard.is_sharded)
            values = {e: v for e in entries if (v := e.shard.values()) is not None}
            prints = fingerprint(list(values.values()))
            self._first_digests = {e: p.digest for e, p in zip(values, prints, strict=True)}
            self._wants_gradients = bool(values)

    def at_gradients(self, tracked: TrackedOptimizer) -> None:
        if self._wants_gradients:
            self._wants_gradients = False
            gradients = {entry: entry.shard.gradient() for entry in self._first_digests}
            self._gradients = spreads(gradients, _SAMPLED_VALUES)

    def read(self, occasion: Occasion) -> Found:
        if not occasion.between_ranks:
            return
        replicas, watched = self.run.index.replicas, self.watched
        kept_equal, is_sharded = replicas.kept_equal(), self.run.index.is_sharded
        averages = any(tracked.averages_periodically for tracked in self.run.counter.optimizers)
        drifts = replicas.drift_on_purpose or averages
        places = {e: e.shard.replica for e in occasion.values if e in watched.trainable}
        entries = [e for e, (_, count) in places.items() if count > 1 or not e.shard.is_sharded]
        self._read_directions()
        prints = occasion.fingerprints
        missing = {entry: occasion.values[entry] for entry in entries if entry not in prints}
        prints.update(zip(missing, fingerprint(list(missing.values())), strict=True))
        for entry in entries:
            digest = prints[entry].digest
            # max_norm rescales the rows that this rank's batch looked up.
            is_free = getattr(entry.module, "max_norm", None) is not None
            if entry.shard.is_sharded:
                number, count = places[entry]
                weight = 0 if is_free else -1 if number else count - 1
                yield entry, DriftReading(imbalance=weight * (digest % _EXACT_IN_A_SUM))
                continue
            replicated = id(entry.shard.tensor) in kept_equal and entry in watched.membership.groups
            digest %= _EXACT_IN_A_FLOAT
            yield entry, ReplicaReading(replicated and not is_free, drifts, digest, digest)
            if entry in self._first_digests and not is_free:
                first = self._first_digests[entry] % _EXACT_IN_A_FLOAT
                reading = DriftReading(0, first, first, beside_shards=is_sharded)
                if (way := self._directions.get(entry)) is not None:
                    reading = reading._replace(highest_direction=way, lowest_direction=way)
                yield entry, reading

    def close(self) -> None:
        self._first_digests, self._directions, self._gradients = {}, {}, None

    def _read_directions(self) -> None:
        """One number that scaling a gradient leaves alone, as clipping does."""
        if self._gradients is not None:
            [gradients], self._gradients = read(self._gradients), None
            for entry, values in gradients.items():
                if len(values) > 4 and 0 < (total := abs(values).sum()) < float("inf"):
                    self._directions[entry] = values[::2].sum() / total
