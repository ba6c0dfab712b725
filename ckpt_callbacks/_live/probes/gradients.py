"""What each tensor's gradient was when its optimizer stepped."""

from ckpt_callbacks._core.readings import GradientReading
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe
from ckpt_callbacks._live.steps.gradients import GradientTrace

_NO_TRACE = GradientTrace()


class GradientProbe(Probe):
    tensor_readings = (GradientReading,)

    def read(self, occasion: Occasion) -> Found:
        return ((entry, self._reading(entry, occasion.new_steps)) for entry in self.watched.entries)

    def _reading(self, entry: TensorEntry, new_steps: int) -> GradientReading:
        trace, membership = self.watched.traces.get(entry, _NO_TRACE), self.watched.membership
        seen, present, size = trace.steps_seen, trace.steps_present, trace.size
        hooked = trace.hooked and not self.run.counter.replays  # a replay fires no hook
        is_leftover = trace.followed and trace.steps_frozen == present == seen
        if entry not in membership.groups or entry in membership.mastered:
            seen = new_steps
            if hooked:  # no optimizer steps this very tensor, so backward is the place to look
                present = trace.backward_passes
                size = max(size, trace.backward_size) if present else 0.0
        return GradientReading(
            followed=trace.followed,
            hooked=hooked,
            out_of_sight=entry.shard.under_engine,
            steps_seen=seen,
            steps_present=present,
            size=size,
            backward_passes=trace.backward_passes,
            backward_size=trace.backward_size,
            leftover_steps=trace.steps_seen if is_leftover else 0,
            in_eval=trace.in_eval if trace.steps_seen else not entry.module.training,
        )
