"""The batches of a stream that is read as training goes."""

from collections.abc import Callable, Iterator

import numpy as np
from jax.sharding import NamedSharding

from jaxcca._core import devices
from jaxcca._core.batch import Batch, Rows
from jaxcca._core.errors import InputError
from jaxcca.data.flow import Flow, Place, Window
from jaxcca.data.stream import prefetched
from jaxcca.train.schedule import ROUND, Schedule

_WINDOW_NUMBERS = 2**23


class Flowing:
    """Rows are shuffled within windows of up to a round of steps. The next window is read while this one trains.

    Which rows a step gets depends only on its number, so a run can be cut anywhere and go on exactly.
    """

    def __init__(
        self, flow: Flow, prepare: Callable[[Rows], Rows], schedule: Schedule, sharding: NamedSharding | None
    ) -> None:
        self.rows, self.sharding = flow.sample, sharding
        self._flow, self._prepare = flow, prepare
        self._seed, self._batch_size = schedule.seed, schedule.batch_size
        most = _WINDOW_NUMBERS // (self._batch_size * sum(x.shape[1] for x in self.rows.matrices))
        # A whole number of windows in each round gives every window one shape, and so one program.
        self._window_steps = max(count for count in range(1, np.clip(most, 1, ROUND) + 1) if ROUND % count == 0)
        self.seek(Place(), steps=0)

    def seek(self, place: Place, steps: int) -> None:
        """Before any batch is read, go to the `place` of the window that follows so many steps."""
        size = self._window_steps * self._batch_size
        self._windows = prefetched(map(self._prepared, self._flow.windows(size, place)))
        self._window = Window(self.rows, place, place)
        self._number = steps // self._window_steps - 1

    def place(self, steps: int) -> Place:
        """Return what `seek` needs to go on, once so many steps are done."""
        return self._window.start if steps // self._window_steps == self._number else self._window.end

    def batches(self, steps: int) -> np.ndarray:
        """Return the numbers of the steps that are left of the round, with a column for each row of a batch."""
        numbers = np.arange(steps, steps - steps % ROUND + ROUND)
        return np.broadcast_to(numbers[:, None], (len(numbers), self._batch_size))

    def segments(self, batches: np.ndarray, _: float) -> Iterator[tuple[Batch, np.ndarray]]:
        numbers, steps = np.divmod(batches[:, 0], self._window_steps)
        for number in np.unique(numbers):
            if number > self._number:
                self._window, self._number = next(self._windows), int(number)
            rows, wanted = self._window.rows, steps[numbers == number]
            order = np.random.default_rng([self._seed, number]).permutation(rows.size)
            order = order[: rows.size - rows.size % self._batch_size].reshape(-1, self._batch_size)
            if wanted.max() >= len(order):
                taken = number * self._window_steps + len(order)
                raise InputError(
                    f"the stream ran out after {taken:,} steps, and an iterator cannot start again; use that many "
                    "steps, or give Stream a function that returns the chunks"
                )
            yield rows.batch, order[wanted]

    def _prepared(self, window: Window) -> Window:
        # One program on the device transforms the rows, in a fraction of the host's time.
        rows = self._prepare(devices.put(window.rows)) if window.rows.size else window.rows
        return window._replace(rows=devices.replicate(rows, self.sharding))
