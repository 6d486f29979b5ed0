"""One replica's engine core: the thread that schedules steps, launches them and waits for them.

It alternates between two kinds of turn. At SCHEDULE it takes in new requests, then schedules and
launches a step. When as many steps are in flight as it allows (two with async scheduling, else
one), or it has nothing to schedule, it blocks until the oldest ends, and at UPDATE passes that
step's tokens on.
"""

from simulation.core import costs
from simulation.core.batch import Batch
from simulation.core.front_end import FrontEnd
from simulation.core.ledger import Ledger
from simulation.core.occupancy import Occupancy
from simulation.core.settings import Settings
from simulation.core.step_recorder import StepRecorder
from simulation.core.step_timer import StepTimer
from simulation.core.structs import Struct

MOST_EMPTY_STEPS = 100  # in a row; a handful is the most that a sound scheduler gives


class EngineCore(Struct):
    number: int  # its replica's, in the result
    idle_sleep_s: float
    ledger: Ledger
    timer: StepTimer
    occupancy: Occupancy
    recorder: StepRecorder
    front_end: FrontEnd
    batches: list[Batch]  # a ring, as long as the steps that may be in flight
    oldest: int
    newest: int  # where the next step goes
    in_flight: int
    now_s: float  # when the thread takes its next turn
    gpu_free_s: float
    is_blocked: bool  # its next turn completes the oldest step
    launched_work: bool  # at its last SCHEDULE
    unfinished: int
    has_news: bool  # a step must follow: to tell the worker what finished, or as the engine polls
    empty_steps: int
    unlogged_preemptions: int

    def __init__(
        self,
        number: int,
        settings: Settings,
        ledger: Ledger,
        timer: StepTimer,
        occupancy: Occupancy,
        recorder: StepRecorder,
    ) -> None:
        self.number, self.ledger, self.timer = number, ledger, timer
        self.occupancy, self.recorder = occupancy, recorder
        self.idle_sleep_s, depth = settings.idle_sleep_s, 2 if settings.async_scheduling else 1
        self.front_end = FrontEnd(ledger, timer)
        self.batches = [Batch(recorder.most_rows) for _ in range(depth)]

    def has_requests(self) -> bool:
        return self.unfinished > 0 or self.has_news

    def next_turn_s(self) -> float:
        if self.in_flight or self.has_requests():
            return self.now_s
        return max(self.now_s, self.front_end.due_s(self.front_end.to_core))

    def has_mail(self) -> bool:
        """Whether a request has reached the core and is yet to be received."""
        return self.front_end.due_s(self.front_end.to_core) <= self.now_s

    def receive(self) -> int:
        index = self.front_end.to_core.pop()
        self.ledger.queued_s[index] = self.now_s
        self.unfinished += 1
        return index

    def begin_step(self) -> None:
        """Close the account of the last step, before the scheduler writes the next."""
        last = self.batches[self.newest - 1 if self.newest else len(self.batches) - 1]
        self.occupancy.record(last, self.now_s)
        batch = self.batches[self.newest]
        batch.load_ms, batch.load_ended_s = last.load_ms, last.load_ended_s

    def launch_step(self) -> None:
        """Start the step that has just been scheduled into `batches[newest]`."""
        batch = self.batches[self.newest]
        self.newest = self._after(self.newest)
        self.in_flight += 1
        self.timer.launch(batch, self._note_moves(batch), self.now_s, self.gpu_free_s)
        self.now_s, self.gpu_free_s = batch.launched_s, max(self.gpu_free_s, batch.gpu_end_s)
        self.has_news, self.launched_work = False, batch.size > 0
        self.empty_steps = 0 if batch.size else self.empty_steps + 1
        if self.empty_steps > MOST_EMPTY_STEPS:
            raise RuntimeError("The scheduler holds requests but schedules none of them.")
        if self.in_flight < len(self.batches) and self.has_requests():
            self._sleep_if_stalled()
        else:
            self._block()

    def drain(self) -> None:
        """With no request to schedule, wait for what is still in flight."""
        self.launched_work = False
        self._block()

    def complete_step(self) -> None:
        """Pass on the tokens of `batches[oldest]`, which the scheduler has just taken in."""
        batch = self.batches[self.oldest]
        self.oldest = self._after(self.oldest)
        self.in_flight -= 1
        self.is_blocked = False
        self.unlogged_preemptions += batch.num_preempted
        if batch.size:
            finished = self.front_end.emit(batch, self.now_s)
            self.unfinished -= finished
            self.has_news = finished > 0 or not self.idle_sleep_s
            if self.recorder.enabled:
                self.recorder.record(self.number, batch, self.unlogged_preemptions)
            self.unlogged_preemptions = 0
        self._sleep_if_stalled()

    def _block(self) -> None:
        batch = self.batches[self.oldest]
        self.now_s = batch.done_s = max(self.now_s, batch.gpu_end_s)
        if batch.size:
            self.now_s += self.timer.core_s(batch, costs.UPDATE)
        self.is_blocked = True

    def _sleep_if_stalled(self) -> None:
        if not self.launched_work and self.has_requests():
            self.now_s += self.idle_sleep_s

    def _note_moves(self, batch: Batch) -> int:
        """Record a step's preemptions and admissions. Returns the length of those admitted."""
        ledger, new_tokens = self.ledger, 0
        for victim in range(batch.num_preempted):
            ledger.preemptions[batch.preempted[victim]] += 1
        for row in range(batch.size - batch.num_admitted, batch.size):
            index = batch.request[row]
            new_tokens += ledger.num_tokens(index)
            if not ledger.preemptions[index]:
                ledger.cached_tokens[index] = batch.computed[row]
        return new_tokens

    def _after(self, position: int) -> int:
        return position + 1 if position + 1 < len(self.batches) else 0
