"""Foresee the next save from the earlier ones, where nothing can be done at the save itself.

Nobody announces a ``torch.save``, a loop may delete its oldest save first, and one rank may save
alone. At the step where such a save is due, every rank can still stop in good time.
"""

from __future__ import annotations

from itertools import pairwise


class SaveInterval:
    def __init__(self, first_step: int) -> None:
        self.seen = [first_step]  # the steps of the latest saves, on this rank
        self.agreed: list[int] = []  # the same list, as all ranks last heard it
        self._known_until = 0

    def note(self, step: int) -> None:
        if step != self.seen[-1]:
            self.seen = [*(each for each in self.seen[-2:] if each < step), step]

    def agree(self, seen: list[int], next_news: int) -> None:
        """``next_news`` is the step by which a newer list will have come."""
        self.agreed, self._known_until = seen, next_news

    def is_due(self, step: int) -> bool:
        if len(self.agreed) < 2:
            return False
        # The longer gap, since an epoch's save may fall just after a regular one.
        period = max(later - earlier for earlier, later in pairwise(self.agreed))
        since = step - self.agreed[-1]
        return since > 0 and since % period == 0 and (since == period or step <= self._known_until)
